add_library(chunkpoint_bench MODULE driver.c)
target_link_libraries(chunkpoint_bench PRIVATE chunkpoint::chunkpoint)

add_executable(chunkpoint_bench_job job.c)
target_link_libraries(chunkpoint_bench_job PRIVATE chunkpoint::chunkpoint Threads::Threads)

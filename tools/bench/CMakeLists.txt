add_library(chunkpoint_bench MODULE driver.c)
target_link_libraries(chunkpoint_bench PRIVATE chunkpoint::chunkpoint)

# The fuzz targets, under Criterion in every build, and under libFuzzer in the one that
# tests/fuzz/run makes. The linker's wrappers are why they are programs of their own.

file(GLOB targets CONFIGURE_DEPENDS targets/*.c)
list(TRANSFORM targets REPLACE "^.*/(.*)\\.c$" "TARGET(\\1)" OUTPUT_VARIABLE names)
list(JOIN names "" names)

file(GLOB harness CONFIGURE_DEPENDS harness/*.c)
list(FILTER harness EXCLUDE REGEX "/replay\\.c$")
add_library(chunkpoint_fuzz_targets OBJECT ${targets} ${harness} ../backends/memory.c)
target_compile_definitions(chunkpoint_fuzz_targets PUBLIC "FUZZ_TARGETS=${names}")
# Seeds of format 1 come from the store that its release wrote.
file(ARCHIVE_EXTRACT INPUT "${PROJECT_SOURCE_DIR}/tests/tools/compatibility/stores/format-1.tar.gz"
     DESTINATION "${CMAKE_CURRENT_BINARY_DIR}")
set_source_files_properties(harness/sample.c PROPERTIES
  COMPILE_DEFINITIONS "FIRST_STORE=\"${CMAKE_CURRENT_BINARY_DIR}/store\"")
target_link_libraries(chunkpoint_fuzz_targets PUBLIC chunkpoint_objects)
foreach(name arena_alloc random_fill clock_wall_ms catalog_locate usleep
             curl_easy_setopt curl_multi_perform curl_multi_info_read)
  target_link_options(chunkpoint_fuzz_targets INTERFACE "LINKER:--wrap=${name}")
endforeach()

add_criterion_program(chunkpoint_fuzz_tests harness/replay.c)
target_link_libraries(chunkpoint_fuzz_tests PRIVATE chunkpoint_fuzz_targets)

if(CHUNKPOINT_SANITIZE MATCHES fuzzer-no-link)
  add_executable(chunkpoint_fuzz)
  target_link_libraries(chunkpoint_fuzz PRIVATE chunkpoint_fuzz_targets chunkpoint_objects)
  target_link_options(chunkpoint_fuzz PRIVATE -fsanitize=fuzzer)
else()
  target_compile_options(chunkpoint_fuzz_targets PRIVATE -O0)
endif()

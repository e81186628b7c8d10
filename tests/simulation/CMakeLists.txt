# The simulation links the library's own objects. The linker sends their calls for threads, clocks
# and entropy to system.c, which has a WRAP for each.

file(GLOB sources CONFIGURE_DEPENDS *.c cluster/*.c)
add_executable(chunkpoint_simulation "${PROJECT_SOURCE_DIR}/tests/sanitizers/options.c" ${sources})
target_link_libraries(chunkpoint_simulation PRIVATE chunkpoint_objects)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS system.c)
file(STRINGS system.c wrapped REGEX "^WRAP\\(")
list(TRANSFORM wrapped REPLACE "^WRAP\\([a-z_]+, ([a-z_]+),.*" "LINKER:--wrap=\\1")
target_link_options(chunkpoint_simulation PRIVATE ${wrapped})

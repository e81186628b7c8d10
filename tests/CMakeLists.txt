# One Criterion program holds every C test but the GPU's and the fuzz targets'. It links the
# library's objects, internals and all.

pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
function(add_criterion_program name)
  add_executable(${name} "${PROJECT_SOURCE_DIR}/tests/sanitizers/options.c" ${ARGN})
  target_compile_options(${name} PRIVATE -O0) # optimising tests costs more than it saves
  target_link_libraries(${name} PRIVATE chunkpoint_objects PkgConfig::CRITERION)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS support/*.c)
add_library(chunkpoint_test_support OBJECT ${sources})
target_link_libraries(chunkpoint_test_support PUBLIC chunkpoint_objects PkgConfig::CRITERION)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c backends/*.c catalog/*.c engine/*.c)
add_criterion_program(chunkpoint_tests ${sources})
target_link_libraries(chunkpoint_tests PRIVATE chunkpoint_test_support)
# Tests stand between the library and these, to model a power loss and to let time pass.
foreach(call fsync fdatasync pwrite64 linkat renameat unlinkat unlink mkdir rmdir clock_wall_ms)
  target_link_options(chunkpoint_tests PRIVATE "LINKER:--wrap=${call}")
endforeach()
# The few that `tests/run mounts` takes into its guest, where a large program is slow to start.
add_criterion_program(chunkpoint_mount_tests backends/conformance.c backends/memory.c
  backends/objects.c backends/posix/clients.c backends/posix/fuse.c support/faults.c
  support/fixture.c support/minio.c support/scratch.c support/upkeep.c)
set_target_properties(chunkpoint_mount_tests PROPERTIES EXCLUDE_FROM_ALL ON)
add_criterion_program(chunkpoint_canary sanitizers/canary.c)
add_subdirectory(fuzz)
add_subdirectory(simulation)

if(TARGET chunkpoint_gpu)
  add_subdirectory(gpu)
endif()

# Its test builds this for Arm. It is here so that the linter knows its flags.
add_library(chunkpoint_arm_kernels OBJECT EXCLUDE_FROM_ALL arm/kernels.c)
target_link_libraries(chunkpoint_arm_kernels PRIVATE chunkpoint_objects)

# One Criterion program holds every C test. It links the library's objects, internals and all.

pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
function(add_criterion_program name)
  add_executable(${name} sanitizers/options.c ${ARGN})
  target_link_libraries(${name} PRIVATE chunkpoint_objects PkgConfig::CRITERION)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c backends/*.c catalog/*.c engine/*.c support/*.c)
add_criterion_program(chunkpoint_tests ${sources})
add_criterion_program(chunkpoint_canary sanitizers/canary.c)

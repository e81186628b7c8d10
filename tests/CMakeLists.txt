# One Criterion program holds every C test. It links the library's objects, internals and all.

pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c backends/*.c catalog/*.c engine/*.c support/*.c)
add_executable(chunkpoint_tests ${sources})
target_link_libraries(chunkpoint_tests PRIVATE chunkpoint_objects PkgConfig::CRITERION)

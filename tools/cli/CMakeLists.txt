include(GNUInstallDirs)

pkg_check_modules(CLI_JANSSON REQUIRED IMPORTED_TARGET jansson)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.c)
add_executable(chunkpoint_cli ${cli_sources})
set_target_properties(chunkpoint_cli PROPERTIES
  OUTPUT_NAME chunkpoint
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(chunkpoint_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(chunkpoint_cli PRIVATE chunkpoint::static PkgConfig::CLI_JANSSON m)

# By this link, a command that is run from the build folder finds the checkout's Python package.
# It is made once, since making it again would take it from under a command that is running.
if(NOT EXISTS ${PROJECT_BINARY_DIR}/python-package)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/tools/python ${PROJECT_BINARY_DIR}/python-package SYMBOLIC)
endif()

install(TARGETS chunkpoint_cli RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})

# The command writes its own man page.
if(NOT CMAKE_CROSSCOMPILING)
  set(man_page ${CMAKE_CURRENT_BINARY_DIR}/chunkpoint.1)
  install(CODE "execute_process(COMMAND [[$<TARGET_FILE:chunkpoint_cli>]] man
                                OUTPUT_FILE [[${man_page}]])")
  install(FILES ${man_page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()

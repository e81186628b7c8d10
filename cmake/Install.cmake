# The libraries, their headers, a CMake package and a pkg-config file. The installed tree can be moved.

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/chunkpoint")
set(pkgconfig_dir "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

# One export each, so that users of the shared library need no headers of its dependencies.
foreach(kind shared static)
  install(TARGETS chunkpoint_${kind} EXPORT chunkpoint-${kind}
          INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(EXPORT chunkpoint-${kind} NAMESPACE chunkpoint:: DESTINATION "${package_dir}")
endforeach()
if(TARGET chunkpoint_gpu)
  install(TARGETS chunkpoint_gpu LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()
foreach(folder IN LISTS CHUNKPOINT_INCLUDE_DIRS)
  install(DIRECTORY "${folder}/chunkpoint" TYPE INCLUDE)
endforeach()

list(JOIN CHUNKPOINT_MODULES " " modules)
set(from "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig")
file(RELATIVE_PATH pkgconfig_to_include "${from}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
# The static library still links the system's shared ones. Requires.private would ask for all that a
# static libcurl needs.
list(JOIN CHUNKPOINT_DEPS_LDFLAGS " " dependency_flags)
configure_file(cmake/chunkpoint.pc.in chunkpoint.pc @ONLY)
configure_file(cmake/chunkpoint-config.cmake.in chunkpoint-config.cmake @ONLY)
write_basic_package_version_file(chunkpoint-config-version.cmake COMPATIBILITY SameMajorVersion)

install(FILES "${PROJECT_BINARY_DIR}/chunkpoint.pc" DESTINATION "${pkgconfig_dir}")
install(FILES "${PROJECT_BINARY_DIR}/chunkpoint-config.cmake"
              "${PROJECT_BINARY_DIR}/chunkpoint-config-version.cmake" DESTINATION "${package_dir}")

cmake_minimum_required(VERSION 3.18)

file(STRINGS engine/include/chunkpoint/chunkpoint.h version REGEX "define CKPT_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(chunkpoint VERSION ${version} LANGUAGES C
        DESCRIPTION "An embeddable checkpoint storage engine")

option(CHUNKPOINT_TESTS "Build the C tests (needs Criterion)" OFF)
option(CHUNKPOINT_WERROR "Treat warnings as errors" OFF)
option(CHUNKPOINT_GPU "Build the GPU module, if the CUDA toolkit and NCCL are found" ON)
set(CHUNKPOINT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/Flags.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Library.cmake)
include(cmake/Gpu.cmake)

# Another project's add_subdirectory gets the library alone.
if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
include(GNUInstallDirs)
include(cmake/Install.cmake)
add_subdirectory(tools/cli)
if(SKBUILD)
  include(cmake/Wheel.cmake)
else()
  add_subdirectory(tools/examples)
  add_subdirectory(tools/bench)
endif()
if(CHUNKPOINT_TESTS)
  add_subdirectory(tests)
endif()

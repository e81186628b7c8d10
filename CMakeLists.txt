cmake_minimum_required(VERSION 3.18)
project(chunkpoint VERSION 0.1.0 LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
option(CHUNKPOINT_TESTS "Build the tests" OFF)

add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPS REQUIRED IMPORTED_TARGET libcrypto libxxhash libzstd sqlite3 jansson)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c backends/*.c catalog/*.c engine/*.c)
add_library(chunkpoint_internal STATIC ${sources})
set_target_properties(chunkpoint_internal PROPERTIES
  POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(chunkpoint_internal PUBLIC . base/include backends/include engine/include)
target_link_libraries(chunkpoint_internal PUBLIC PkgConfig::DEPS Threads::Threads m)

if(CHUNKPOINT_TESTS)
  pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
  file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/base/*.c tests/backends/*.c tests/catalog/*.c
       tests/engine/*.c tests/support/*.c)
  add_executable(chunkpoint_tests ${tests})
  target_link_libraries(chunkpoint_tests chunkpoint_internal PkgConfig::CRITERION)
endif()

# Finds the system's libraries, and names all that are missing in one message.

# The CMake package and the pkg-config file pass this list on to whoever links statically.
set(CHUNKPOINT_MODULES libcrypto libxxhash libzstd sqlite3 jansson libcurl expat)
set(debian_packages libssl-dev libxxhash-dev libzstd-dev libsqlite3-dev libjansson-dev
                    libcurl4-openssl-dev libexpat1-dev)

find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
  message(FATAL_ERROR "Chunkpoint needs pkg-config. On Debian or Ubuntu:\n"
                      "  apt-get install pkg-config\n")
endif()

set(missing_modules "")
set(missing_packages "")
foreach(module package IN ZIP_LISTS CHUNKPOINT_MODULES debian_packages)
  pkg_check_modules(CHUNKPOINT_${module} QUIET ${module})
  if(NOT CHUNKPOINT_${module}_FOUND)
    string(APPEND missing_modules " ${module}")
    string(APPEND missing_packages " ${package}")
  endif()
endforeach()
find_path(CHUNKPOINT_UTHASH uthash.h)
if(NOT CHUNKPOINT_UTHASH)
  string(APPEND missing_modules " uthash")
  string(APPEND missing_packages " uthash-dev")
endif()
if(missing_modules)
  message(FATAL_ERROR "Chunkpoint needs the development files of:${missing_modules}. "
                      "On Debian or Ubuntu:\n  apt-get install${missing_packages}\n")
endif()

pkg_check_modules(CHUNKPOINT_DEPS REQUIRED IMPORTED_TARGET GLOBAL ${CHUNKPOINT_MODULES})

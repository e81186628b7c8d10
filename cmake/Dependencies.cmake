# Finds the system's libraries, and names in one message all that are missing or too old.

# The CMake package and the pkg-config file pass this list on to whoever links statically.
set(CHUNKPOINT_MODULES libcrypto libxxhash libzstd sqlite3 jansson libcurl expat)
set(least_versions 1.1.1 0.8.1 1.4.4 3.26.0 2.13 7.76.0 2.2.5)
set(debian_packages libssl-dev libxxhash-dev libzstd-dev libsqlite3-dev libjansson-dev
                    libcurl4-openssl-dev libexpat1-dev)
set(without_root "Without root, or for newer libraries:\n  conda env create -f environment.yml\n")

find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
  message(FATAL_ERROR "Chunkpoint needs pkg-config. On Debian or Ubuntu:\n"
                      "  apt-get install pkg-config\n" "${without_root}")
endif()

set(problems "")
set(packages "")
foreach(module least package IN ZIP_LISTS CHUNKPOINT_MODULES least_versions debian_packages)
  pkg_check_modules(CHUNKPOINT_${module} QUIET ${module})
  set(found "${CHUNKPOINT_${module}_VERSION}")
  if(NOT CHUNKPOINT_${module}_FOUND)
    string(APPEND problems "  ${module} ${least} or later, and found none\n")
  elseif(found VERSION_LESS least)
    string(APPEND problems "  ${module} ${least} or later, and found ${found}\n")
    unset(CHUNKPOINT_${module}_FOUND CACHE) # so that the next run looks again
  else()
    continue()
  endif()
  string(APPEND packages " ${package}")
endforeach()
if(problems)
  message(FATAL_ERROR "Chunkpoint needs the development files of:\n${problems}"
                      "On Debian or Ubuntu:\n  apt-get install${packages}\n" "${without_root}")
endif()

pkg_check_modules(CHUNKPOINT_DEPS REQUIRED IMPORTED_TARGET GLOBAL ${CHUNKPOINT_MODULES})

# libchunkpoint, shared and static, from one set of objects. Both export ckpt_* and nothing else.

set(CHUNKPOINT_ABI_VERSION 0)
set(CHUNKPOINT_INCLUDE_DIRS base/include backends/include engine/include)
list(TRANSFORM CHUNKPOINT_INCLUDE_DIRS PREPEND "${PROJECT_SOURCE_DIR}/")

set(dependencies PkgConfig::CHUNKPOINT_DEPS Threads::Threads m ${CMAKE_DL_LIBS})

# The tests link these objects directly, to reach internal functions.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c backends/*.c catalog/*.c engine/*.c)
list(FILTER sources EXCLUDE REGEX "/engine/gpu/module/[^/]*$")
add_library(chunkpoint_objects OBJECT ${sources})
set_target_properties(chunkpoint_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(chunkpoint_objects PUBLIC
  "${PROJECT_SOURCE_DIR}" ${CHUNKPOINT_INCLUDE_DIRS})
target_link_libraries(chunkpoint_objects PUBLIC ${dependencies})

# See base/xxh3.h. On Arm, the baseline has NEON.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  include(CheckLibraryExists)
  check_library_exists(xxhash XXH3_128bits_dispatch "${CHUNKPOINT_libxxhash_LIBDIR}"
                       CHUNKPOINT_XXHASH_DISPATCHES)
  if(NOT CHUNKPOINT_XXHASH_DISPATCHES)
    target_compile_definitions(chunkpoint_objects PRIVATE OWN_XXH3_DISPATCH)
    set_source_files_properties(base/xxh3_avx2.c PROPERTIES COMPILE_OPTIONS -mavx2)
    set_source_files_properties(base/xxh3_avx512.c PROPERTIES COMPILE_OPTIONS -mavx512f)
  endif()
endif()

set(exports "${CMAKE_CURRENT_LIST_DIR}/exports.map")
add_library(chunkpoint_shared SHARED $<TARGET_OBJECTS:chunkpoint_objects>)
target_link_options(chunkpoint_shared PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(chunkpoint_shared PROPERTIES EXPORT_NAME chunkpoint LINK_DEPENDS "${exports}"
  VERSION ${PROJECT_VERSION} SOVERSION ${CHUNKPOINT_ABI_VERSION})

# Hidden visibility means nothing in an archive, where a plain name such as map_get would clash with
# the application's. So link the objects into one, and make every other symbol local to it.
set(prelinked "${PROJECT_BINARY_DIR}/libchunkpoint.o")
add_custom_command(OUTPUT "${prelinked}"
  COMMAND "${CMAKE_LINKER}" -r -o "${prelinked}" $<TARGET_OBJECTS:chunkpoint_objects>
  COMMAND "${CMAKE_OBJCOPY}" --wildcard --keep-global-symbol=ckpt_* "${prelinked}"
  DEPENDS chunkpoint_objects $<TARGET_OBJECTS:chunkpoint_objects>
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(chunkpoint_static STATIC "${prelinked}")
set_target_properties(chunkpoint_static PROPERTIES EXPORT_NAME static LINKER_LANGUAGE C)

foreach(library chunkpoint_shared chunkpoint_static)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME chunkpoint)
  target_include_directories(${library} INTERFACE "$<BUILD_INTERFACE:${CHUNKPOINT_INCLUDE_DIRS}>")
  target_link_libraries(${library} PRIVATE ${dependencies})
endforeach()
add_library(chunkpoint::chunkpoint ALIAS chunkpoint_shared)
add_library(chunkpoint::static ALIAS chunkpoint_static)

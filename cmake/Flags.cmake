# Compiler settings for everything in the tree. None of them reaches the library's users.

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS ON)
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
if(CHUNKPOINT_WERROR)
  add_compile_options(-Werror)
endif()

if(CHUNKPOINT_SANITIZE)
  add_compile_options(-fsanitize=${CHUNKPOINT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -O1 -UNDEBUG)
  add_link_options(-fsanitize=${CHUNKPOINT_SANITIZE})
endif()

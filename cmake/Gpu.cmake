# The GPU module, which libchunkpoint loads on demand. It takes only headers from the toolkit, and
# finds the CUDA Runtime and NCCL when it is first used.

if(NOT CHUNKPOINT_GPU)
  return()
endif()

# A conda environment may have the headers without nvcc, by which CMake knows a toolkit.
set(conda_cuda "$ENV{CONDA_PREFIX}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux")
string(REPLACE "aarch64-linux" "sbsa-linux" conda_cuda "${conda_cuda}")
if(EXISTS "${conda_cuda}/include/crt/host_defines.h"
   AND EXISTS "${conda_cuda}/include/cuda_runtime_api.h" AND NOT CHUNKPOINT_TESTS)
  set(CUDAToolkit_FOUND TRUE)
  set(CUDAToolkit_INCLUDE_DIRS "${conda_cuda}/include" "$ENV{CONDA_PREFIX}/include")
  set(CUDAToolkit_LIBRARY_DIR "${conda_cuda}/lib")
else()
  find_package(CUDAToolkit 12 QUIET)
endif()
find_path(CHUNKPOINT_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
          PATH_SUFFIXES include)
if(NOT CUDAToolkit_FOUND OR NOT CHUNKPOINT_NCCL_INCLUDE)
  message(STATUS "The GPU module is left out: it needs the CUDA toolkit, 12 or later, and nccl.h")
  return()
endif()

add_library(chunkpoint_cuda_headers INTERFACE)
target_include_directories(chunkpoint_cuda_headers SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} "${CHUNKPOINT_NCCL_INCLUDE}")

file(GLOB sources CONFIGURE_DEPENDS engine/gpu/module/*.c)
add_library(chunkpoint_gpu MODULE ${sources})
target_include_directories(chunkpoint_gpu PRIVATE "${PROJECT_SOURCE_DIR}" ${CHUNKPOINT_INCLUDE_DIRS})
target_link_libraries(chunkpoint_gpu PRIVATE chunkpoint_cuda_headers ${CMAKE_DL_LIBS})
# The run path is for a program that has not loaded a runtime of its own.
set_target_properties(chunkpoint_gpu PROPERTIES OUTPUT_NAME chunkpoint-gpu C_VISIBILITY_PRESET hidden
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
add_dependencies(chunkpoint_shared chunkpoint_gpu)

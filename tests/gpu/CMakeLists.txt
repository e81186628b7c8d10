# The doubles of the CUDA Runtime and NCCL, and the two programs that test the GPU paths.

set(doubles_folder "${PROJECT_BINARY_DIR}/gpu-doubles")
function(add_double name folder version)
  file(GLOB sources CONFIGURE_DEPENDS doubles/${folder}/*.c)
  add_library(${name}_double SHARED ${sources})
  target_include_directories(${name}_double PRIVATE "${PROJECT_SOURCE_DIR}" ${CHUNKPOINT_INCLUDE_DIRS})
  target_link_libraries(${name}_double PUBLIC chunkpoint_cuda_headers
                        PRIVATE Threads::Threads rt ${CMAKE_DL_LIBS} ${ARGN})
  target_link_options(${name}_double PRIVATE "LINKER:-Bsymbolic")
  set_target_properties(${name}_double PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version}
    LIBRARY_OUTPUT_DIRECTORY "${doubles_folder}" BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
endfunction()
add_double(cudart cuda ${CUDAToolkit_VERSION_MAJOR})
add_double(nccl nccl 2 cudart_double)
# nccl.h declares two functions without prototypes.
target_compile_options(nccl_double PRIVATE -Wno-missing-prototypes)

file(GLOB sources CONFIGURE_DEPENDS support/*.c)
add_library(chunkpoint_gpu_support OBJECT ${sources})
target_link_libraries(chunkpoint_gpu_support PUBLIC chunkpoint_test_support cudart_double nccl_double)

function(add_gpu_program name folder run_path)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_criterion_program(${name} ${sources})
  target_link_libraries(${name} PRIVATE chunkpoint_gpu_support chunkpoint_test_support)
  target_link_options(${name} PRIVATE "LINKER:--no-as-needed" ${ARGN})
  set_target_properties(${name} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${run_path}")
  add_dependencies(${name} chunkpoint_gpu)
endfunction()

# This one finds NVIDIA's libraries, unless LD_LIBRARY_PATH leads it to the doubles.
add_gpu_program(chunkpoint_card_tests card "${CUDAToolkit_LIBRARY_DIR}" "LINKER:--enable-new-dtags")
# This one finds the doubles, whatever LD_LIBRARY_PATH says.
add_gpu_program(chunkpoint_double_tests controlled "$ORIGIN/gpu-doubles" "LINKER:--disable-new-dtags")

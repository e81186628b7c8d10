add_executable(chunkpoint_train train.c)
set_target_properties(chunkpoint_train PROPERTIES
  OUTPUT_NAME train RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
target_link_libraries(chunkpoint_train PRIVATE chunkpoint::chunkpoint m)

find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND)
  add_executable(chunkpoint_mpi_shards mpi_shards.c)
  set_target_properties(chunkpoint_mpi_shards PROPERTIES
    OUTPUT_NAME mpi_shards RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
  target_link_libraries(chunkpoint_mpi_shards PRIVATE chunkpoint::chunkpoint MPI::MPI_C)
endif()

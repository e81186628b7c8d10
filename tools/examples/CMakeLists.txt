add_executable(chunkpoint_train train.c)
set_target_properties(chunkpoint_train PROPERTIES
  OUTPUT_NAME train RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
target_link_libraries(chunkpoint_train PRIVATE chunkpoint::chunkpoint m)

# What `pip install` adds to the Python sources: the library beside them, and the command on PATH.

# A wheel holds no symbolic links, so the library goes in once, under its plain name.
install(PROGRAMS "$<TARGET_FILE:chunkpoint_shared>" RENAME libchunkpoint.so
        DESTINATION chunkpoint COMPONENT wheel)
if(TARGET chunkpoint_gpu)
  install(TARGETS chunkpoint_gpu LIBRARY DESTINATION chunkpoint COMPONENT wheel)
endif()
install(TARGETS chunkpoint_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT wheel)

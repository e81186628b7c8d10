# What `pip install` adds to the Python sources: the library and the command beside them, and the
# module that starts the command.

# A wheel holds no symbolic links, so the library goes in once, under its plain name.
install(PROGRAMS "$<TARGET_FILE:chunkpoint_shared>" RENAME libchunkpoint.so
        DESTINATION chunkpoint COMPONENT wheel)
if(TARGET chunkpoint_gpu)
  install(TARGETS chunkpoint_gpu LIBRARY DESTINATION chunkpoint COMPONENT wheel)
endif()
# Like the library, it keeps the run path by which it finds libraries outside the system's folders.
install(PROGRAMS "$<TARGET_FILE:chunkpoint_cli>" DESTINATION chunkpoint COMPONENT wheel)
install(FILES tools/cli/_chunkpoint_launcher.py DESTINATION . COMPONENT wheel)

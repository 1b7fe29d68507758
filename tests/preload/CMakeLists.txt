# Libraries that the end-to-end tests load with LD_PRELOAD: see tests/support/shims.py.
# They are built without sanitizers, since programs such as env and unshare load them too.
foreach(name failed_disk hash_collision held_backup held_disk held_worker power_cut resolver)
    add_library(preload_${name} MODULE ${name}.c)
    throng_source(preload_${name})
    target_compile_options(preload_${name} PRIVATE -fno-sanitize=all)
    target_link_options(preload_${name} PRIVATE -fno-sanitize=all)
    target_link_libraries(preload_${name} PRIVATE ${CMAKE_DL_LIBS})
    set_target_properties(preload_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name} C_VISIBILITY_PRESET default
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/preload)
endforeach()

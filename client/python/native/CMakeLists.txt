# The binding and all of libthrong, as one library inside the Python package.
add_library(throng_python MODULE binding.c)
target_link_libraries(throng_python PRIVATE throng_client)
target_link_options(throng_python PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)
throng_source(throng_python)

# With links to its sources beside it, the package runs from the build folder: put BUILD/python on PYTHONPATH.
set(package ${PROJECT_BINARY_DIR}/python/throng)
set_target_properties(throng_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH python)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${python}/throng ${python}/throng/[a-z]* ${python}/throng/*.py)
file(MAKE_DIRECTORY ${package})
foreach(entry ${entries})
    file(CREATE_LINK ${python}/throng/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

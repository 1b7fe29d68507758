file(READ fetch.lua script HEX)
string(REGEX REPLACE "(..)" "0x\\1," script "${script}")
file(CONFIGURE OUTPUT fetch_lua.inc CONTENT "${script}\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS fetch.lua)

throng_library(throng_compare_tunnel SOURCES paths.c tunnel.c LINKS throng_compare)
target_include_directories(throng_compare_tunnel PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

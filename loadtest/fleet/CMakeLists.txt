# For the soak, the bench and the tests. It is not installed.
add_executable(throng-fleet fleet.c main.c)
target_link_libraries(throng-fleet PRIVATE throng_static throng_common)
throng_source(throng-fleet)

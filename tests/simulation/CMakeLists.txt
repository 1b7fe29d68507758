throng_library(throng_simulator SOURCES simulator.c LINKS throng_test_keys throng_worker)
foreach(name clock_gettime getpeername listener_get_pause_count listener_start listener_stop recvmmsg sendmmsg bind_sockets
        uv_now worker_call worker_join worker_start)
    target_link_options(throng_simulator INTERFACE -Wl,--wrap=${name})
endforeach()

throng_test(mail_simulation_test SOURCES mail_simulation_test.c LINKS throng_simulator)
throng_test(simulation_test SOURCES simulation_test.c LINKS throng_simulator)

set(allocators aligned_alloc calloc free malloc mmap munmap realloc reallocarray)
list(TRANSFORM allocators PREPEND -Wl,--wrap=)
throng_test(allocation_test SOURCES allocation_test.c allocator.c LINKS throng_static throng_test_keys throng_worker ${allocators})

set(library_calls connect uv_hrtime uv_timer_start uv_timer_stop)
list(TRANSFORM library_calls PREPEND -Wl,--wrap=)
throng_test(promise_test SOURCES hosts.c promise_test.c LINKS throng_static throng_simulator ${library_calls})
throng_test(mail_promise_test SOURCES hosts.c mail_promise_test.c LINKS throng_static throng_simulator ${library_calls})
throng_test(topics_simulation_test SOURCES hosts.c topics_simulation_test.c LINKS throng_static throng_simulator
            ${library_calls})

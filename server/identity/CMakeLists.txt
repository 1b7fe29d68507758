throng_library(throng_identity
    SOURCES
        subscription_bloom_filter.c
        key_groups.c
        presence.c
        registry.c
        ticket_file.c
        ticket_keys.c
        tickets.c
    LINKS throng_memory Threads::Threads)

throng_test(tickets_test SOURCES tests/tickets_test.c LINKS throng_identity throng_test_keys)

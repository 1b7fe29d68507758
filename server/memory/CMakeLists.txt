throng_library(throng_memory
    SOURCES
        block.c
        budget.c
        index.c
        number_set.c
        fair_share.c
        table.c
    LINKS throng_server_base)

throng_test(memory_test SOURCES tests/memory_test.c LINKS throng_memory)
throng_test(number_set_test SOURCES tests/number_set_test.c LINKS throng_memory)
throng_test(share_test SOURCES tests/fair_share_test.c LINKS throng_memory)

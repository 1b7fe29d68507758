throng_library(throng_worker
    SOURCES
        input.c
        listener.c
        relay.c
        sweep.c
        worker.c
    LINKS throng_handshake)

throng_library(throng_handshake
    SOURCES
        admit.c
        authenticate.c
        control.c
        gateway.c
        queue.c
    LINKS throng_routing)

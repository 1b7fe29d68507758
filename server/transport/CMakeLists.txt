throng_library(throng_transport
    SOURCES
        backlog.c
        bind.c
        progress.c
        proxy_protocol.c
        tcp.c
        transport.c
        udp.c
    LINKS throng_identity PkgConfig::UV)

throng_test(udp_test SOURCES tests/udp_test.c LINKS throng_transport -Wl,--wrap=sendmmsg)

if(NOT THRONG_NATS)
    throng_library(throng_cluster SOURCES stub.c LINKS throng_worker)
    return()
endif()

pkg_check_modules(NATS REQUIRED IMPORTED_TARGET libnats)

throng_library(throng_cluster
    SOURCES
        sync/presence_sync.c
        transport/nats_connection.c
        sync/claims.c
        cluster.c
        control_channel.c
        sync/lookup.c
        transport/nats_options.c
        transport/packet.c
        transport/peers.c
        sync/publications.c
        remote_store.c
        sync/revocation_gossip.c
        sync/barrier.c
        sync/store_nodes.c
        sync/ticket_exchange.c
    LINKS throng_worker PkgConfig::NATS)

throng_test(packet_test SOURCES tests/packet_test.c LINKS throng_cluster)

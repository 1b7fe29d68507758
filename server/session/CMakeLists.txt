throng_library(throng_session
    SOURCES
        addresses.c
        emit.c
        evict.c
        extra.c
        give_way.c
        keys.c
        lifecycle.c
        open.c
        path.c
        pending.c
        rekey.c
        renewal.c
        report.c
        seal.c
        session.c
    LINKS throng_transport)

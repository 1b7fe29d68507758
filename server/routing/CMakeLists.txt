throng_library(throng_routing
    SOURCES
        claim.c
        deliver.c
        handover.c
        inbox.c
        mail_requests.c
        plain.c
        remote.c
        route.c
        router.c
        store_requests.c
        store_users.c
        whois.c
    LINKS throng_session throng_store)

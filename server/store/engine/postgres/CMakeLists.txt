if(THRONG_POSTGRES)
    pkg_check_modules(LIBPQ REQUIRED IMPORTED_TARGET GLOBAL libpq>=14)
    target_sources(throng_store PRIVATE cache.c leader_election.c commands.c conninfo.c database.c engine.c epoch.c page.c
        schema.c watermark.c)
    target_link_libraries(throng_store PUBLIC PkgConfig::LIBPQ)
else()
    target_sources(throng_store PRIVATE stub.c)
endif()

throng_test(postgres_cache_test SOURCES tests/cache_test.c LINKS throng_store)

#include "server/admin/credential_counts.h"

#include "common/clock.h"
#include "server/base/log.h"

enum { REFRESH_DELAY_FACTOR = 50, UNTHROTTLED_MAX_NS = 20000000 };

struct credential_counts credential_counts_get(struct credential_counts_cache *cache, const char *directory,
                                               const struct config_snapshot *config) {
    if (clock_monotonic_ns() < cache->next_refresh_ns)
        return cache->counts;
    uint64_t start_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID), now_s = clock_wall_us() / 1000000;
    struct dbfile db;
    struct credential_counts counts;
    struct error error;
    if (credential_db_open(&db, directory, DBFILE_READ_NOWAIT, &error) &&
        credential_db_count(&db, config->revocations, now_s, now_s + config->settings.expiry_warning_ms / 1000, &counts,
                            &error))
        cache->counts = counts;
    else if (!db.is_busy)
        log_rate_limited("register", "cannot count the expiring credentials: %s", error.text);
    dbfile_close(&db);
    uint64_t elapsed_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
    cache->next_refresh_ns =
        elapsed_ns < UNTHROTTLED_MAX_NS ? 0 : clock_monotonic_ns() + REFRESH_DELAY_FACTOR * elapsed_ns;
    return cache->counts;
}

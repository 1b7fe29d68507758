/* Cached counts of the credential database's entries, which include offline clients. Main thread only. */
#ifndef THRONG_SERVER_ADMIN_CREDENTIAL_COUNTS_H
#define THRONG_SERVER_ADMIN_CREDENTIAL_COUNTS_H

#include "server/config/snapshot.h"
#include "server/credentials/credential_db.h"

/* Zero-initialize it. */
struct credential_counts_cache {
    struct credential_counts counts;
    uint64_t next_refresh_ns; /* monotonic time before which `counts` is reused */
};

/* Returns the counts. A slow recount is limited to 2% of the time, so those of a large database may be some seconds
 * stale. While a command holds the database's lock, the previous counts are returned. */
struct credential_counts credential_counts_get(struct credential_counts_cache *cache, const char *directory,
                                               const struct config_snapshot *config);

#endif

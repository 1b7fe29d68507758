/* The store thread's view of the relay's revocations and renewals, which the main thread replaces concurrently. */
#ifndef THRONG_SERVER_STORE_REVOKED_H
#define THRONG_SERVER_STORE_REVOKED_H

#include <pthread.h>
#include <stdatomic.h>

#include "server/config/snapshot.h"

struct revoked_view {
    pthread_mutex_t lock;
    const struct config_snapshot *config; /* NULL for none */
    _Atomic uint64_t digest;              /* of the revocations and renewals in `config`; 0 if there are none */
};

/* Makes `view` borrow `config`. On return, the previous snapshot is no longer in use. */
void revoked_view_set(struct revoked_view *view, const struct config_snapshot *config);

/* Returns true if a credential of `name` in `group`, issued at `issued_us`, is revoked. */
bool revoked_view_is_revoked(struct revoked_view *view, const char *group, uint64_t name, uint64_t issued_us);

/* Sets *renewal to the verified renewal that replaces the credential in `query`. Returns false if there is none. */
bool revoked_view_find_renewal(struct revoked_view *view, const struct renewal_query *query,
                               struct credential *renewal);

#endif

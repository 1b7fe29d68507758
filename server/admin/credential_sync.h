/* Copies this node's credential database to the credential directory in the store: its changes twice a second or on
 * demand, and all of it if the store lacks the last checkpoint (see credential_batch.h). Main thread only. */
#ifndef THRONG_SERVER_ADMIN_CREDENTIAL_SYNC_H
#define THRONG_SERVER_ADMIN_CREDENTIAL_SYNC_H

#include "server/admin/store_request.h"
#include "server/credentials/credential_export.h"

/* Zero-initialize it. It must not move until the loop has run after credential_sync_stop. */
struct credential_sync {
    bool is_started;
    uv_timer_t timer;
    struct store_request_slot slot;
    uint64_t node_id; /* distinguishes this node's checkpoints from those of a copy of its database */
    struct credential_export_cursor cursor, next_cursor; /* before and after the request in flight */
    uint64_t status_hash;                                /* of the database file, when `cursor` was last at its end */
    bool has_more;                                       /* after the request in flight */
    bool is_heartbeat; /* the request in flight was sent while the database was locked */
    uint64_t last_request_ms;
    uint64_t requested_flush, sent_flush, completed_flush;
};

/* Starts the periodic sync. Does nothing if the node's store is disabled. */
void credential_sync_start(struct credential_sync *sync, uv_loop_t *loop, struct node *node);

/* Stops the sync. Does nothing unless it was started. */
void credential_sync_stop(struct credential_sync *sync);

/* Starts sending the database's current contents. Returns a flush number for credential_sync_is_flushed. */
uint64_t credential_sync_flush(struct credential_sync *sync);

/* Returns whether flush number `flush` has ended. A store or database error also ends it; the data is retried later. */
bool credential_sync_is_flushed(const struct credential_sync *sync, uint64_t flush);

#endif

/* Runs all synchronisation of this node's credentials, renewals and revocations with the store and the other nodes, and
 * decides when a node that has a backplane begins to admit clients. On the main thread. */
#ifndef THRONG_SERVER_ADMIN_NODE_SYNC_H
#define THRONG_SERVER_ADMIN_NODE_SYNC_H

#include "server/admin/credential_sync.h"
#include "server/admin/peer_renewals.h"
#include "server/admin/renewal_sync.h"
#include "server/admin/revocation_sync.h"

/* Zero-initialize it. It must not move until node_sync_destroy. */
struct node_sync {
    struct node *node; /* NULL unless started */
    struct credential_sync credentials;
    struct renewal_sync *store_renewals;
    struct revocation_sync store_revocations;
    struct peer_renewals peer_renewals;
    uv_timer_t startup_timer;
    uint64_t startup_flush, flush_deadline_ms; /* of the credential database; 0 until the peers are merged */
    bool is_ready;            /* the node admits clients, and the credential directory has its credentials */
    uint64_t slow_startup_ms; /* when to log that the node is still waiting */
    bool has_logged_delay;
};

/* Starts synchronising; call it after node_start. Call node_sync_stop even on failure. */
bool node_sync_start(struct node_sync *sync, uv_loop_t *loop, struct node *node, struct error *error);

/* Starts sending the current credentials, renewals and revocations to the store. Returns a flush number for
 * node_sync_is_flushed. */
uint64_t node_sync_flush(struct node_sync *sync);

/* Returns whether flush number `flush` has ended. A store error also ends it; the data is retried later. */
bool node_sync_is_flushed(const struct node_sync *sync, uint64_t flush);

/* Stops synchronising. Call it before node_stop. */
void node_sync_stop(struct node_sync *sync);

/* Frees what `sync` owns. Call it after the node has stopped and the loop has run. */
void node_sync_destroy(struct node_sync *sync);

#endif

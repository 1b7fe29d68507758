/* Merges this node's revocations with the copy in a shared store, in both directions. Running nodes send each other
 * revocations directly; the copy is for a node that starts while those that had them are down. On the main thread. */
#ifndef THRONG_SERVER_ADMIN_REVOCATION_SYNC_H
#define THRONG_SERVER_ADMIN_REVOCATION_SYNC_H

#include "server/admin/store_request.h"
#include "server/store/credentials/revocation_list.h"

/* Zero-initialize it. It must not move until the node has stopped and the loop has run. */
struct revocation_sync {
    bool is_started, is_flushing;
    bool has_merged; /* all that the store held at some time since the start is in the node's list or pending batch */
    uv_timer_t timer;
    struct store_request_slot slot;
    enum revocation_operation operation; /* of the request in flight, or the next one */
    uint8_t cursor[REVOCATION_CURSOR_BYTES];
    uint64_t generation;              /* of the list whose history the next two count */
    size_t sent_count, sending_count; /* without and with the request in flight */
    uint64_t local_digest, store_digest;
    unsigned mismatch_count; /* of the polls that have found these two digests, which differ */
    uint8_t response[REVOCATION_MESSAGE_MAX_BYTES];
};

/* Starts polling the store. Does nothing unless the node has a backplane and a store in PostgreSQL. */
void revocation_sync_start(struct revocation_sync *sync, uv_loop_t *loop, struct node *node);

/* Stops polling. Does nothing unless `sync` was started. */
void revocation_sync_stop(struct revocation_sync *sync);

/* Sends the node's new revocations now, or after the request in flight. Sets is_flushing until they are
 * stored, or the store has failed. */
void revocation_sync_flush(struct revocation_sync *sync);

#endif

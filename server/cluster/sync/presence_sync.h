/* Decides which node publishes $presence/NAME. When a name's first link on this node connects, or its last one
 * disconnects, the change is sent to the other nodes before a barrier. This node then publishes it, unless a peer
 * vetoes it because the name is online there too.
 *
 * For concurrent changes on two nodes, the first to connect and the last to disconnect publish. In ambiguous cases a
 * state is published twice, never omitted. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_PRESENCE_SYNC_H
#define THRONG_SERVER_CLUSTER_SYNC_PRESENCE_SYNC_H

#include "common/hash_table.h"
#include "common/list.h"
#include "server/cluster/transport/peers.h"

struct presence_sync {
    struct peers *peers;
    struct hash_table by_name;
    struct list pending, in_flight;            /* entries for the next barrier, and those sent in the current one */
    uint64_t lamport_clock, barrier_timestamp; /* the Lamport clock, and its value when the current barrier began */
};

/* Initializes a zeroed `presence`, which borrows `peers`. */
void presence_sync_init(struct presence_sync *presence, struct peers *peers);

/* Frees all entries without publishing them. */
void presence_sync_destroy(struct presence_sync *presence);

/* Dequeues this node's presence changes and merges them into the entries. */
void presence_sync_collect_changes(struct presence_sync *presence);

/* Sends the pending changes to all peers. Call at the start of a barrier. Returns whether there were any. */
bool presence_sync_send_changes(struct presence_sync *presence);

/* Publishes the sent changes that no peer vetoed. Call when the barrier completes. */
void presence_sync_publish_changes(struct presence_sync *presence);

/* Handles a CLUSTER_FRAME_PRESENCE from `from`: records a veto, or vetoes the peer's change if necessary. */
void presence_sync_handle_frame(struct presence_sync *presence, struct peer *from, const struct cluster_frame *frame);

#endif

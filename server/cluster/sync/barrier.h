/* A barrier confirms that all peers have received a batch of updates: the node sends the updates, then a marker that
 * each peer acknowledges. Streams are ordered, so any response to an update precedes the acknowledgement. A node has
 * one barrier in flight, and collects the next one's updates meanwhile. It does not wait for a disconnected peer.
 *
 * The updates are changes to this node's subscription Bloom filter, and presence changes: names whose first local link
 * has connected or whose last has disconnected. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_BARRIER_H
#define THRONG_SERVER_CLUSTER_SYNC_BARRIER_H

#include "server/cluster/sync/presence_sync.h"
#include "server/cluster/sync/publications.h"

struct cluster_barrier {
    struct peers *peers;
    struct publications *publications;
    struct presence_sync *presence_sync;
    uint64_t awaited_peers; /* bitmask of the peers that have not yet acknowledged */
    bool has_ticked; /* since the last barrier began. Presence changes are sent only after a tick, to batch them */
    uint64_t subscription_sequence; /* sequence number of the last subscription that this barrier covers */
};

/* Handles a CLUSTER_FRAME_BARRIER from `from`: acknowledges a marker, or records an acknowledgement. */
void barrier_handle_frame(struct cluster_barrier *barrier, struct peer *from, const struct cluster_frame *frame);

/* Stops waiting for the acknowledgement of `peer`. */
void barrier_on_peer_disconnected(struct cluster_barrier *barrier, const struct peer *peer);

/* Completes the current barrier if all peers have acknowledged it, and starts the next. Call once per loop iteration,
 * between receiving and sending. */
void barrier_advance(struct cluster_barrier *barrier, bool is_tick);

#endif

/* Replicates revocations by set union (anti-entropy). While a peer's digest differs from the local one, it is sent each
 * new local revocation. It is sent the whole list, newest first, when it connects or when the digests make no
 * progress. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_REVOCATION_GOSSIP_H
#define THRONG_SERVER_CLUSTER_SYNC_REVOCATION_GOSSIP_H

#include <stdatomic.h>

#include "server/cluster/transport/peers.h"
#include "server/config/revocations.h"

struct revocation_gossip {
    struct peers *peers;
    uint64_t lineage, digest; /* of the local list, as of the last revocation_gossip_send_updates */
    struct revocation_peer_state {
        bool is_new;
        size_t next_local_index, full_sync_remaining; /* positions in the local list's history */
        uint64_t peer_digest, last_progress_ms;
    } peer_states[MAX_PEERS];
    atomic_bool matches_peers; /* every peer's digest equals the local one; readable from any thread */

    pthread_mutex_t lock; /* protects `received`, which the main thread dequeues */
    struct revocation_batch received;
};

/* Initializes a zeroed `gossip`, which borrows `peers`. */
void revocation_gossip_init(struct revocation_gossip *gossip, struct peers *peers);

/* Frees the received revocations. */
void revocation_gossip_destroy(struct revocation_gossip *gossip);

/* Resets the replication state for `peer`. */
void revocation_gossip_on_peer_connected(struct revocation_gossip *gossip, const struct peer *peer);

/* Handles a CLUSTER_FRAME_REVOCATION: queues it for the main thread if it is valid and not already in effect. */
void revocation_gossip_handle_frame(struct revocation_gossip *gossip, const struct cluster_frame *frame);

/* Sends revocations to the peers whose digests differ. Call once per loop iteration. */
void revocation_gossip_send_updates(struct revocation_gossip *gossip);

/* Returns the received revocations that the local list lacked. The caller clears the batch. Any thread. */
struct revocation_batch revocation_gossip_dequeue_received(struct revocation_gossip *gossip);

#endif

/* Fetches renewals from the other nodes directly, so that they propagate without a store. Main thread only.
 *
 * A node polls each peer's digest twice a second. If it has not merged a set with that digest, it fetches the renewals
 * that are later than all of its own; if the digests still differ, it fetches all.
 *
 *     request:  after_us u64 | index u64
 *     response: 1 if the node admits clients u8 | a renewal batch, whose sequence is the next index, or 0 at the end */
#ifndef THRONG_SERVER_ADMIN_PEER_RENEWALS_H
#define THRONG_SERVER_ADMIN_PEER_RENEWALS_H

#include "server/admin/renewal_merge.h"

/* Zero-initialize it. It must not move until the loop has run after peer_renewals_stop. */
struct peer_renewals {
    struct node *node; /* NULL unless started */
    uv_async_t receiver;
    uv_timer_t timer;
    struct renewal_merge merge;
    struct renewal_peer {
        uint32_t peer_id;
        bool has_merged, is_admitting;
        uint64_t merged_digest;  /* of its renewals, when this node last had them all */
        uint64_t fetched_digest; /* of its renewals, when this node last fetched the latest of them */
    } peers[CLUSTER_MAX_PEERS];
    size_t peer_count, peer_index; /* the peer that is being polled */
    uint32_t token;                /* of the last request */
    bool awaits_response, is_fetch_complete;
    uint64_t after_us, next_index, digest; /* of the fetch from that peer; after_us is UINT64_MAX for a poll */
};

/* Starts polling. Does nothing for a node without a backplane. Returns false if no file descriptor is available. */
bool peer_renewals_start(struct peer_renewals *sync, uv_loop_t *loop, struct node *node);

/* Stops polling. Does nothing unless `sync` was started. */
void peer_renewals_stop(struct peer_renewals *sync);

/* Frees the unmerged renewals. Call it once the loop has run after peer_renewals_stop. */
void peer_renewals_destroy(struct peer_renewals *sync);

/* Returns whether the renewals of every connected peer have been merged since it connected. Sets *has_admitting_peer
 * to whether one of those peers admits clients. */
bool peer_renewals_are_merged(struct peer_renewals *sync, bool *has_admitting_peer);

#endif

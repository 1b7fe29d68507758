/* Forwards publications for live subscribers to each peer whose subscription Bloom filter matches. A peer whose stream
 * rejects a publication is notified of the gap. Bloom filter updates are synchronized by barriers; see barrier.h. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_PUBLICATIONS_H
#define THRONG_SERVER_CLUSTER_SYNC_PUBLICATIONS_H

#include "server/cluster/transport/peers.h"

struct publications {
    struct peers *peers;
    struct subscription_bloom_filter *local_bloom;
    uint64_t *sent_words;            /* the SUBSCRIPTION_BLOOM_WORDS of `local_bloom`, as of the last barrier */
    uint64_t *peer_words[MAX_PEERS]; /* each peer's Bloom filter; NULL while it is all zeros */
    bool has_published;

    /* Bitmasks of peers. */
    uint64_t needs_full_sync;  /* has not yet been sent the local Bloom filter */
    uint64_t synced_peers;     /* has sent its whole Bloom filter; until then it gets every publication */
    uint64_t unfiltered_peers; /* its Bloom filter could not be allocated, so it always gets every publication */
    uint64_t pending_gaps;     /* has not yet been notified of a gap */
};

/* Initializes a zeroed `publications`; set peers->keys first. Returns false if allocation fails; call
 * publications_destroy even then. */
bool publications_init(struct publications *publications, struct peers *peers);

/* Frees all Bloom filters and wipes the hash key. */
void publications_destroy(struct publications *publications);

/* Schedules sending `peer` the whole Bloom filter, and a gap if this node has ever published. */
void publications_on_peer_connected(struct publications *publications, const struct peer *peer);

/* Discards the state for `peer`. */
void publications_on_peer_disconnected(struct publications *publications, const struct peer *peer);

/* Enqueues `publication` for every peer that may have a matching subscriber. */
void publications_send(struct publications *publications, const struct remote_publication *publication);

/* Handles a CLUSTER_FRAME_PUBLICATION: delivers it locally, or reports a gap if it is empty. */
void publications_handle_frame(struct publications *publications, const struct cluster_frame *frame);

/* Sends the pending gap notifications. Call at each tick. */
void publications_send_gaps(struct publications *publications);

/* Sends the changed words of the Bloom filter, and all non-zero words to new peers. Call at the start of a barrier.
 * Returns whether the barrier is needed. */
bool publications_send_bloom_updates(struct publications *publications);

/* Applies a CLUSTER_FRAME_BLOOM_UPDATE to the Bloom filter of `from`. */
void publications_handle_bloom_update(struct publications *publications, const struct peer *from,
                                      const struct cluster_frame *frame);

/* Marks `from` as synchronized: its whole Bloom filter precedes its first barrier. */
void publications_on_barrier(struct publications *publications, const struct peer *from);

#endif

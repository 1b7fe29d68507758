/* Finds the node that owns an address. There is no directory: a node broadcasts a query, buffers the messages for that
 * address meanwhile, and caches the result until the name is claimed again. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_LOOKUP_H
#define THRONG_SERVER_CLUSTER_SYNC_LOOKUP_H

#include "server/cluster/transport/peers.h"
#include "server/memory/index.h"

enum { LOOKUP_EPOCH_COUNT = 16384 };

struct lookup {
    struct peers *peers;
    struct location *cache;
    size_t cache_mask;
    uint32_t epochs[LOOKUP_EPOCH_COUNT]; /* by name hash; a cached location is valid while its epoch is unchanged */
    struct slot_table queries;
    struct hash_index by_address;
    struct fair_share query_shares, pending_shares; /* open queries, and the bytes buffered for them, by quota owner */
    bool has_deferred_queries; /* a query that has all its responses is waiting for peers_is_discovery_complete */
};

/* Initializes a zeroed `lookup`, with a cache sized from `max_memory` (bytes). Returns false if allocation fails; call
 * lookup_destroy even then. */
bool lookup_init(struct lookup *lookup, struct peers *peers, uint64_t max_memory);

/* Frees the cache and the tables. No query may be open. */
void lookup_destroy(struct lookup *lookup);

/* Forwards a local client's `message` to the node that owns its destination, buffering it during a query. On failure,
 * the sender gets a notice. */
void lookup_send_message(struct lookup *lookup, const struct remote_message *message);

/* Queries the peers for the text of the name `hash`, and sends the result to `requester`. */
void lookup_resolve_name(struct lookup *lookup, struct remote_requester requester, uint64_t hash);

/* Responds to a CLUSTER_FRAME_LOOKUP from `from`. */
void lookup_handle_query(struct lookup *lookup, struct peer *from, const struct cluster_frame *frame);

/* Handles a CLUSTER_FRAME_LOOKUP_RESPONSE from `from`. */
void lookup_handle_response(struct lookup *lookup, struct peer *from, const struct cluster_frame *frame);

/* Invalidates the cached locations of the name hash `name`, and of the names that share its epoch. */
static inline void lookup_invalidate_name(struct lookup *lookup, uint64_t name) {
    lookup->epochs[name % LOOKUP_EPOCH_COUNT]++;
}

/* Invalidates the cache and sends every open query to `peer`. */
void lookup_on_peer_connected(struct lookup *lookup, struct peer *peer);

/* Invalidates the cache and stops waiting for `peer`. Unless `is_graceful`, the queries that depended on it fail as
 * unreachable rather than offline. */
void lookup_on_peer_disconnected(struct lookup *lookup, struct peer *peer, bool is_graceful);

/* Completes the queries that were deferred until the end of peer discovery. */
void lookup_on_tick(struct lookup *lookup);

#endif

/* A receiver's deduplication cache: the delivery state of each sender's latest message ids, so that a retransmitted
 * message is dispatched only once.
 *
 * When it is full, it evicts the least recently used sender of the name with the greatest weight (to within a factor of
 * two). So the ports of one name never evict those of a name that uses less of the cache. */
#ifndef THRONG_CLIENT_LIB_RELIABILITY_DEDUP_CACHE_H
#define THRONG_CLIENT_LIB_RELIABILITY_DEDUP_CACHE_H

#include "client/lib/reliability/address_table.h"
#include "common/list.h"

enum {
    DEDUP_WINDOW_IDS = 1024, /* per sender: twice this library's limit of unacknowledged messages */
    DEDUP_TABLE_WEIGHT = 4,  /* added to a sender's weight of 1 if its ids need a table */
    DEDUP_RANK_COUNT = 32,
};

enum delivery_state { DELIVERY_UNSEEN, DELIVERY_DISPATCHED, DELIVERY_ACKED };

struct dedup_cache {
    struct address_table senders, names;
    size_t weight;
    struct list ranks[DEDUP_RANK_COUNT]; /* names by log2 of their weight, least recently used first */
};

/* Identifies a message by its sender, the local port and the sender's id for it. */
struct message_id {
    struct address peer;
    uint32_t port, id;
};

/* Initializes an empty `cache`. */
void dedup_cache_init(struct dedup_cache *cache);

/* Frees all entries, leaving `cache` empty and usable. */
void dedup_cache_clear(struct dedup_cache *cache);

/* Records the arrival of `message`, and sets `*state` to its previous state. An unseen message becomes
 * DELIVERY_DISPATCHED. Evicts senders to keep the total weight within `capacity`. Returns false, without recording the
 * message, if allocation fails. */
MUST_USE bool dedup_cache_record_arrival(struct dedup_cache *cache, struct message_id message,
                                         bool is_first_transmission, size_t capacity, enum delivery_state *state);

/* Returns the state of `message`, which is DELIVERY_UNSEEN if it is not cached. */
enum delivery_state dedup_cache_get_state(const struct dedup_cache *cache, struct message_id message);

/* Changes a dispatched `message` to `state`: DELIVERY_ACKED, or DELIVERY_UNSEEN after a nack. Returns false, and
 * changes nothing, if it is not in DELIVERY_DISPATCHED or allocation fails. */
bool dedup_cache_set_state(struct dedup_cache *cache, struct message_id message, enum delivery_state state);

#endif

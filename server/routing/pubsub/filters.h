/* The live subscriptions of one worker's sessions: a trie of filter levels for each group, with the set of subscribed
 * sessions at the node where a filter ends. A filter is stored once, regardless of its subscriber count. */
#ifndef THRONG_SERVER_ROUTING_PUBSUB_FILTERS_H
#define THRONG_SERVER_ROUTING_PUBSUB_FILTERS_H

#include "proto/wire/publish.h"
#include "server/identity/registry.h"
#include "server/identity/subscription_bloom_filter.h"
#include "server/memory/number_set.h"

struct filters {
    const uint8_t *hash_key;
    struct subscription_bloom_filter
        *bloom; /* advertises the subscriptions to the other nodes; NULL without a cluster */
    struct slot_table nodes;
    struct hash_index children;   /* hash of parent and level -> node index */
    struct hash_index by_session; /* session -> subscription key: node index * 2 + no_local */
    struct number_set subscribers;
    uint64_t count;
};

/* Initializes a zeroed `filters`. Returns false if allocation fails; call filters_destroy even then. */
bool filters_init(struct filters *filters, const struct registry *registry, struct subscription_bloom_filter *bloom);

/* Frees the trie. All sessions must have been removed. */
void filters_destroy(struct filters *filters);

/* Subscribes `session` to `filter` in `group`, or updates `no_local` of an existing subscription. Returns STORE_OK,
 * STORE_TOO_MANY_SUBSCRIPTIONS if the session has `max_subscriptions` others, or STORE_BUSY if allocation fails. */
enum store_status filters_add(struct filters *filters, uint32_t session, uint64_t group, struct byte_span filter,
                              bool no_local, uint64_t max_subscriptions);

/* Unsubscribes `session` from `filter` in `group`, if it is subscribed. */
void filters_remove(struct filters *filters, uint32_t session, uint64_t group, struct byte_span filter);

/* Removes every subscription of `session`. */
void filters_remove_session(struct filters *filters, uint32_t session);

/* Hashes a session index for use as a hash_index key. The tag is collision-free: no two sessions have the same one. */
static inline uint64_t session_hash_index(uint32_t session) {
    uint32_t mixed = session * UINT32_C(0x9e3779b1);
    return (uint64_t)mixed << 32 | mixed >> 3;
}

/* A topic as the hashes that the trie is keyed by. */
struct hashed_topic {
    const uint64_t *hashes; /* the group's hash, then one per level */
    uint32_t level_count;
    bool is_reserved;
};

/* Hashes `topic` into `hash_buffer`, which the result borrows. */
struct hashed_topic filters_hash_topic(const struct filters *filters, uint64_t group, struct byte_span topic,
                                       uint64_t hash_buffer[1 + TOPIC_MAX_LEVELS]);

enum { FILTERS_PREFETCH_TOPICS = 32, FILTERS_PREFETCH_STEPS = 4 * FILTERS_PREFETCH_TOPICS };

/* Returns whether the trie is too large for the inner CPU caches, so that prefetching is worthwhile. */
static inline bool filters_should_prefetch(const struct filters *filters) {
    return filters->nodes.allocated_count >= 8192;
}

/* Traverses the trie for `count` `topics` in lockstep, so that their cache misses overlap. This is only an optimization
 * for subscribers_find. Writes the first subscriber of some matching filters to `sessions`, and returns their
 * number. */
size_t filters_prefetch(const struct filters *filters, const struct hashed_topic *const *topics, size_t count,
                        uint32_t sessions[FILTERS_PREFETCH_STEPS]);

/* An iterator over the subscribers of one topic, in session index order and without duplicates (a k-way merge with a
 * min-heap). Any subscription change invalidates it. Zero-initialize it; its memory is reused between topics. */
struct subscribers {
    struct set_cursor {
        const struct set_word *next, *end;
        bool no_local;
    } *heap;
    size_t count, capacity;
    size_t nodes_visited;
};

/* A bitmap of subscribers: bit n stands for session index `base` + n. */
struct subscriber_word {
    uint32_t base;
    uint32_t bits,
        no_local; /* `no_local` is the subset of `bits` that skips publications from the session's own name */
};

/* Starts iterating over the subscribers of `topic` from session `start_index`; the first word may include lower
 * indexes. Returns false if allocation fails. */
bool subscribers_find(struct subscribers *subscribers, const struct filters *filters, const struct hashed_topic *topic,
                      uint32_t start_index);

/* Returns whether there are at least `min_count` subscribers, counting a session once per matching filter. Call
 * directly after subscribers_find. */
bool subscribers_has_min_count(const struct subscribers *subscribers, size_t min_count);

/* Returns whether both iterators matched the same filters. Call directly after subscribers_find. */
bool subscribers_have_same_filters(const struct subscribers *left, const struct subscribers *right);

/* Returns a session of the next word without advancing, or TABLE_NONE. */
static inline uint32_t subscribers_peek_session(const struct subscribers *subscribers) {
    const struct set_word *word = subscribers->count > 0 ? subscribers->heap->next : NULL;
    return word != NULL && word->bits != 0 ? word->base + (uint32_t)__builtin_ctz(word->bits) : TABLE_NONE;
}

/* Stores the next word of subscribers in `word`. Returns false at the end. */
bool subscribers_read_word(struct subscribers *subscribers, struct subscriber_word *word);

/* Frees the iterator's heap. */
void subscribers_destroy(struct subscribers *subscribers);

#endif

/* A Bloom filter of one node's live subscriptions. Other nodes use it to decide whether to forward a publication.
 *
 * It has a fixed size, and may give false positives but no false negatives. A subscription sets one slot for each
 * prefix of its topic filter (its group; then `a`, `a/+`, `a/+/c`) and one for the end of the topic filter. A topic is
 * matched by traversing the set slots like a trie. Every node hashes with the same key. */
#ifndef THRONG_SERVER_IDENTITY_SUBSCRIPTION_BLOOM_FILTER_H
#define THRONG_SERVER_IDENTITY_SUBSCRIPTION_BLOOM_FILTER_H

#include <sodium.h>
#include <stdatomic.h>

#include "common/bytes.h"
#include "common/prng.h"
#include "proto/wire/topic.h"

enum {
    SUBSCRIPTION_BLOOM_WORDS = 1 << 14,
    SUBSCRIPTION_BLOOM_SLOTS = 64 * SUBSCRIPTION_BLOOM_WORDS,
    TOPIC_KEY_BYTES = crypto_shorthash_KEYBYTES
};

/* Returns the keyed hash of one topic level. */
static inline uint64_t topic_hash_level(const uint8_t key[TOPIC_KEY_BYTES], struct byte_span level) {
    uint8_t hash[crypto_shorthash_BYTES];
    crypto_shorthash(hash, level.data, level.length, key);
    return load_be64(hash);
}

/* Returns the hash of the empty prefix in `group`. */
static inline uint64_t topic_hash_root(const uint8_t key[TOPIC_KEY_BYTES], uint64_t group) {
    uint8_t bytes[sizeof group];
    store_be64(bytes, group);
    return topic_hash_level(key, (struct byte_span){bytes, sizeof bytes});
}

/* Returns the hash of the prefix with hash `parent`, extended by the level with hash `level`. */
static inline uint64_t topic_hash_child(uint64_t parent, uint64_t level) {
    return prng_mix(prng_mix(parent) + level);
}

/* Returns the hash that marks the prefix with hash `filter_hash` as a complete topic filter. */
static inline uint64_t topic_hash_end(uint64_t filter_hash) {
    return topic_hash_child(filter_hash, 0);
}

/* This node's counting Bloom filter. Zero-initialize it, and set `key` before any thread starts. */
struct subscription_bloom_filter {
    uint8_t key[TOPIC_KEY_BYTES];
    atomic_bool has_changed;
    /* A worker gives each subscription a sequence number after adding it to the filter. The other nodes have received
     * all subscriptions up to `confirmed_sequence`. */
    _Atomic uint64_t last_sequence, confirmed_sequence;
    _Atomic uint64_t changed_words[SUBSCRIPTION_BLOOM_WORDS / 64];
    _Atomic uint32_t counts[SUBSCRIPTION_BLOOM_SLOTS];
};

/* Adds `delta`, which is 1 or -1, to the counter of the slot for `hash`. Thread-safe. */
void subscription_bloom_update(struct subscription_bloom_filter *bloom, uint64_t hash, int delta);

/* Calls `on_word` with the index and current bits of each 64-slot word that may have changed since the last call. Only
 * one thread may call it at a time. */
void subscription_bloom_collect_changes(struct subscription_bloom_filter *bloom,
                                        void (*on_word)(void *context, size_t word, uint64_t bits), void *context);

/* The precomputed hashes of a topic, for matching it against several Bloom filters. */
struct topic_hashes {
    uint64_t root, single_level_wildcard, multi_level_wildcard;
    bool is_reserved;
    size_t level_count;
    uint64_t levels[TOPIC_MAX_LEVELS];
};

/* Computes `hashes` for `topic` in `group`. */
void topic_hashes_init(struct topic_hashes *hashes, const uint8_t key[TOPIC_KEY_BYTES], uint64_t group,
                       struct byte_span topic);

/* Returns whether the Bloom filter bits `words` may contain a subscription that matches `topic`. */
bool subscription_bloom_may_match(const uint64_t words[SUBSCRIPTION_BLOOM_WORDS], const struct topic_hashes *topic);

#endif

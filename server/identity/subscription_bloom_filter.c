#include "server/identity/subscription_bloom_filter.h"

enum { MAX_STEPS = 256 }; /* then report a match: in a dense filter the search can branch at every level */

void subscription_bloom_update(struct subscription_bloom_filter *bloom, uint64_t hash, int delta) {
    size_t slot = hash % SUBSCRIPTION_BLOOM_SLOTS, word = slot / 64;
    bloom->counts[slot] += (uint32_t)delta;
    /* Flag the word even if the slot was already set: the thread that set it may not have flagged it yet. */
    bloom->changed_words[word / 64] |= UINT64_C(1) << word % 64;
    bloom->has_changed = true;
}

void subscription_bloom_collect_changes(struct subscription_bloom_filter *bloom,
                                        void (*on_word)(void *context, size_t word, uint64_t bits), void *context) {
    if (!atomic_exchange(&bloom->has_changed, false))
        return;
    for (size_t i = 0; i < COUNT_OF(bloom->changed_words); i++)
        for (uint64_t changed = atomic_exchange(&bloom->changed_words[i], 0); changed != 0; changed &= changed - 1) {
            size_t word = 64 * i + (size_t)__builtin_ctzll(changed);
            uint64_t bits = 0;
            for (size_t bit = 0; bit < 64; bit++)
                bits |= (uint64_t)(bloom->counts[64 * word + bit] > 0) << bit;
            on_word(context, word, bits);
        }
}

void topic_hashes_init(struct topic_hashes *hashes, const uint8_t key[TOPIC_KEY_BYTES], uint64_t group,
                       struct byte_span topic) {
    struct byte_span levels[TOPIC_MAX_LEVELS];
    hashes->root = topic_hash_root(key, group);
    hashes->single_level_wildcard = topic_hash_level(key, (struct byte_span){(const uint8_t *)"+", 1});
    hashes->multi_level_wildcard = topic_hash_level(key, (struct byte_span){(const uint8_t *)"#", 1});
    hashes->is_reserved = topic_is_reserved(topic);
    hashes->level_count = topic_split_levels(topic, levels);
    for (size_t i = 0; i < hashes->level_count; i++)
        hashes->levels[i] = topic_hash_level(key, levels[i]);
}

struct trie_search {
    const uint64_t *words;
    const struct topic_hashes *topic;
    size_t step_count;
};

static bool is_slot_set(const struct trie_search *search, uint64_t hash) {
    return search->words[hash % SUBSCRIPTION_BLOOM_SLOTS / 64] >> hash % 64 & 1;
}

/* Returns whether a topic filter that starts with the prefix `prefix_hash` may match the topic. The prefix matches the
 * topic's first `depth` levels. */
static bool match_prefix(struct trie_search *search, uint64_t prefix_hash, size_t depth) {
    const struct topic_hashes *topic = search->topic;
    if (!is_slot_set(search, prefix_hash))
        return false;
    bool allows_wildcards = depth > 0 || !topic->is_reserved;
    uint64_t wildcard_hash = topic_hash_child(prefix_hash, topic->multi_level_wildcard);
    if (++search->step_count > MAX_STEPS ||
        (allows_wildcards && is_slot_set(search, wildcard_hash) && is_slot_set(search, topic_hash_end(wildcard_hash))))
        return true;
    if (depth == topic->level_count)
        return is_slot_set(search, topic_hash_end(prefix_hash));
    return (allows_wildcards &&
            match_prefix(search, topic_hash_child(prefix_hash, topic->single_level_wildcard), depth + 1)) ||
           match_prefix(search, topic_hash_child(prefix_hash, topic->levels[depth]), depth + 1);
}

bool subscription_bloom_may_match(const uint64_t words[SUBSCRIPTION_BLOOM_WORDS], const struct topic_hashes *topic) {
    return match_prefix(&(struct trie_search){words, topic, 0}, topic->root, 0);
}

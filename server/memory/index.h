/* A hash index from 64-bit hashes to table indexes, at about 10 bytes per entry. It stores only part of each hash (the
 * tag), so the caller must verify each match. Shards resize independently, which keeps every pause short. A shard uses
 * linear probing with sorted entries, so a miss ends as early as a hit. Hashes must be keyed. */
#ifndef THRONG_SERVER_MEMORY_INDEX_H
#define THRONG_SERVER_MEMORY_INDEX_H

#include "common/bytes.h"
#include "server/memory/table.h"

enum { INDEX_TAG_BITS = 35 }; /* one bit fewer than fits, so no entry equals the empty marker */

struct index_shard {
    uint64_t *entries; /* tag in the high bits, value in the low TABLE_INDEX_BITS */
    uint32_t bucket_count, count;
};

struct hash_index {
    struct index_shard *shards;
    uint32_t shard_mask;
    bool is_sparse;
};

/* Initializes `index` with 2^`shard_bits` empty shards. Returns false if allocation fails. */
bool index_init(struct hash_index *index, unsigned shard_bits);

/* Initializes `index` as index_init does, but with about half the load factor: it uses twice the memory, and a lookup
 * rarely probes more than three entries. */
bool index_init_sparse(struct hash_index *index, unsigned shard_bits);

/* Frees the memory of `index`, which may be all zeros. */
void index_destroy(struct hash_index *index);

/* Adds an entry from `hash` to `value`; duplicate hashes are allowed. Returns false if the shard cannot grow at
 * `priority`. */
bool index_insert(struct hash_index *index, uint64_t hash, uint32_t value, enum alloc_priority priority);

/* Allocates a slot of `class_id` in `table`, inserts it under `hash` and returns its table index. Returns TABLE_NONE,
 * having done neither, if allocation fails. */
uint32_t index_alloc_slot(struct hash_index *index, uint64_t hash, struct slot_table *table, unsigned class_id,
                          enum alloc_priority priority);

/* Removes the entry from `hash` to `value`, which must exist. */
void index_remove(struct hash_index *index, uint64_t hash, uint32_t value);

/* Returns the bits of `hash` that an entry stores. */
static inline uint64_t index_get_tag(uint64_t hash) {
    return hash >> (64 - INDEX_TAG_BITS);
}

/* Returns the home bucket of `tag` in `shard`. */
static inline uint64_t *shard_get_bucket(const struct index_shard *shard, uint64_t tag) {
    return shard->entries + (tag * shard->bucket_count >> INDEX_TAG_BITS);
}

/* Returns the bucket at which a lookup of `hash` starts, for prefetching. */
static inline uint64_t *index_get_bucket(const struct hash_index *index, uint64_t hash) {
    return shard_get_bucket(&index->shards[hash & index->shard_mask], index_get_tag(hash));
}

/* Returns the first candidate entry for `hash`. The candidates are consecutive, and end where index_entry_matches is
 * false. */
static inline uint64_t *index_seek(const struct hash_index *index, uint64_t hash) {
    uint64_t *entry = index_get_bucket(index, hash), min_entry = index_get_tag(hash) << TABLE_INDEX_BITS;
    entry += *entry < min_entry; /* The first two probes are unpredictable, so they are branchless. */
    entry += *entry < min_entry;
    while (UNLIKELY(*entry < min_entry))
        entry++;
    return entry;
}

/* Whether `entry` has the tag of `hash`. */
static inline bool index_entry_matches(const uint64_t *entry, uint64_t hash) {
    return *entry >> TABLE_INDEX_BITS == index_get_tag(hash);
}

/* Returns the table index stored in `entry`. */
static inline uint32_t index_get_value(const uint64_t *entry) {
    return (uint32_t)*entry & TABLE_INDEX_MASK;
}

/* Replaces the table index in `entry` with `value` and keeps the tag. */
static inline void index_set_value(uint64_t *entry, uint32_t value) {
    *entry = (*entry & ~(uint64_t)TABLE_INDEX_MASK) | value;
}

/* Iterates `entry` over the entries of `index` that have the tag of `hash`. */
#define INDEX_FOR_EACH(entry, hash_index, hash)                                                                        \
    for (uint64_t *(entry) = index_seek(hash_index, hash); index_entry_matches(entry, hash); (entry)++)

#endif

#include "server/memory/index.h"

#include <stdlib.h>

#include "common/bytes.h"

#define EMPTY_ENTRY UINT64_MAX

static const uint64_t empty_shard_entries[1] = {EMPTY_ENTRY};

/* Returns the entry array length for `bucket_count` buckets. Probes never wrap: they continue into an overflow area
 * whose last entry stays empty. */
static size_t get_array_length(uint32_t bucket_count) {
    return (size_t)bucket_count + MIN(bucket_count / 4, 16U) + 2;
}

static void clear_shard(struct index_shard *shard) {
    if (shard->bucket_count > 0)
        budget_free(shard->entries, get_array_length(shard->bucket_count) * sizeof(uint64_t));
    *shard = (struct index_shard){.entries = (uint64_t *)empty_shard_entries};
}

bool index_init(struct hash_index *index, unsigned shard_bits) {
    *index = (struct hash_index){.shard_mask = (UINT32_C(1) << shard_bits) - 1};
    index->shards = calloc((size_t)index->shard_mask + 1, sizeof *index->shards);
    for (uint32_t i = 0; index->shards != NULL && i <= index->shard_mask; i++)
        clear_shard(&index->shards[i]);
    return index->shards != NULL;
}

bool index_init_sparse(struct hash_index *index, unsigned shard_bits) {
    bool is_initialized = index_init(index, shard_bits);
    index->is_sparse = true;
    return is_initialized;
}

void index_destroy(struct hash_index *index) {
    for (uint32_t i = 0; index->shards != NULL && i <= index->shard_mask; i++)
        clear_shard(&index->shards[i]);
    free(index->shards);
}

/* Rehashes all entries of `source` into `destination`. Returns false if they exceed its overflow area. */
static bool copy_entries(const struct index_shard *source, struct index_shard *destination) {
    uint64_t *next = destination->entries,
             *last = destination->entries + get_array_length(destination->bucket_count) - 1;
    memset(destination->entries, 0xff, get_array_length(destination->bucket_count) * sizeof(uint64_t));
    for (const uint64_t *entry = source->entries; destination->count < source->count; entry++) {
        if (*entry == EMPTY_ENTRY)
            continue;
        next = MAX(next, shard_get_bucket(destination, *entry >> TABLE_INDEX_BITS));
        if (next == last)
            return false;
        *next++ = *entry;
        destination->count++;
    }
    return true;
}

static uint32_t grow_bucket_count(uint32_t bucket_count) {
    return bucket_count + bucket_count / 5 + 4;
}

/* Rehashes `shard` into at least `bucket_count` buckets. Returns false, with `shard` unchanged, if allocation fails. */
static bool resize_shard(struct index_shard *shard, uint32_t bucket_count, enum alloc_priority priority) {
    for (;; bucket_count = grow_bucket_count(bucket_count)) {
        struct index_shard resized = {budget_alloc(get_array_length(bucket_count) * sizeof(uint64_t), priority),
                                      bucket_count, 0};
        if (resized.entries == NULL)
            return false;
        if (copy_entries(shard, &resized)) {
            clear_shard(shard);
            *shard = resized;
            return true;
        }
        clear_shard(&resized);
    }
}

bool index_insert(struct hash_index *index, uint64_t hash, uint32_t value, enum alloc_priority priority) {
    struct index_shard *shard = &index->shards[hash & index->shard_mask];
    do {
        uint64_t *insertion_point = index_seek(index, hash), *gap = insertion_point;
        while (*gap != EMPTY_ENTRY)
            gap++;
        uint32_t max_count =
            index->is_sparse ? shard->bucket_count / 5 * 2 : shard->bucket_count - shard->bucket_count / 7;
        if (shard->count < max_count && gap < shard->entries + get_array_length(shard->bucket_count) - 1) {
            memmove(insertion_point + 1, insertion_point, (size_t)(gap - insertion_point) * sizeof *insertion_point);
            *insertion_point = index_get_tag(hash) << TABLE_INDEX_BITS | value;
            shard->count++;
            return true;
        }
    } while (resize_shard(shard, grow_bucket_count(shard->bucket_count), priority));
    return false;
}

uint32_t index_alloc_slot(struct hash_index *index, uint64_t hash, struct slot_table *table, unsigned class_id,
                          enum alloc_priority priority) {
    uint32_t slot = table_alloc_slot(table, class_id, priority);
    if (slot == TABLE_NONE || index_insert(index, hash, slot, priority))
        return slot;
    table_free_slot(table, slot);
    return TABLE_NONE;
}

void index_remove(struct hash_index *index, uint64_t hash, uint32_t value) {
    struct index_shard *shard = &index->shards[hash & index->shard_mask];
    uint64_t *gap = index_seek(index, hash);
    while (index_get_value(gap) != value)
        gap++;
    for (; gap[1] != EMPTY_ENTRY && shard_get_bucket(shard, gap[1] >> TABLE_INDEX_BITS) <= gap; gap++)
        gap[0] = gap[1];
    *gap = EMPTY_ENTRY;
    if (--shard->count == 0)
        clear_shard(shard);
    else if (shard->count < shard->bucket_count / 8)
        resize_shard(shard, grow_bucket_count(2 * shard->count), ALLOC_ESSENTIAL); /* best effort */
}

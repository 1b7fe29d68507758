#include "server/session/replay_cache.h"

#include <string.h>

/* Never 0, which marks an empty way. */
static uint32_t get_tag(uint64_t hash) {
    return (uint32_t)(hash >> 32) | 1;
}

/* Returns the index of `tag` in `bucket`, or the last index if it is absent. */
static size_t find_way(const uint32_t *bucket, uint32_t tag) {
    size_t way = 0;
    while (way < REPLAY_CACHE_WAYS - 1 && bucket[way] != tag)
        way++;
    return way;
}

bool replay_cache_contains(const struct replay_cache *cache, uint64_t hash) {
    const uint32_t *bucket = cache->tags[hash % REPLAY_CACHE_BUCKETS];
    return bucket[find_way(bucket, get_tag(hash))] == get_tag(hash);
}

void replay_cache_insert(struct replay_cache *cache, uint64_t hash) {
    uint32_t *bucket = cache->tags[hash % REPLAY_CACHE_BUCKETS];
    memmove(bucket + 1, bucket, find_way(bucket, get_tag(hash)) * sizeof *bucket);
    bucket[0] = get_tag(hash);
}

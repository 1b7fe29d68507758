/* A fixed-size set of the HELLOs that were seen most recently, by keyed hash. It is not thread-safe. */
#ifndef THRONG_SERVER_SESSION_REPLAY_CACHE_H
#define THRONG_SERVER_SESSION_REPLAY_CACHE_H

#include <stdint.h>

enum { REPLAY_CACHE_BUCKETS = 2048, REPLAY_CACHE_WAYS = 8 };

/* All zeros is an empty cache. */
struct replay_cache {
    uint32_t tags[REPLAY_CACHE_BUCKETS][REPLAY_CACHE_WAYS]; /* the most recently inserted is first in its bucket */
};

/* Returns whether `hash` was inserted and has not been evicted. A false positive has a probability below 2^-27. */
bool replay_cache_contains(const struct replay_cache *cache, uint64_t hash);

/* Makes `hash` the most recent entry of its bucket. A full bucket evicts its least recent entry. */
void replay_cache_insert(struct replay_cache *cache, uint64_t hash);

#endif

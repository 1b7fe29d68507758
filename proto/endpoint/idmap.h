/* A hash map from session ids to 32-bit values, with linear probing. Id 0 marks an empty entry; the relay never assigns
 * it. */
#ifndef THRONG_PROTO_ENDPOINT_IDMAP_H
#define THRONG_PROTO_ENDPOINT_IDMAP_H

#include <stdbool.h>

#include "common/bytes.h"

struct idmap_entry {
    uint32_t id, value;
};

/* Initialize to {0}. */
struct idmap {
    struct idmap_entry *entries;
    size_t capacity, count; /* capacity is 0 or a power of two */
};

/* Returns the index at which the probe sequence for `id` starts. */
static inline size_t idmap_get_home_index(const struct idmap *map, uint32_t id) {
    return (size_t)((id * UINT64_C(0x9e3779b97f4a7c15)) >> 32) & (map->capacity - 1);
}

static inline void idmap_prefetch(const struct idmap *map, uint32_t id) {
    if (map->capacity > 0)
        __builtin_prefetch(&map->entries[idmap_get_home_index(map, id)]);
}

/* Returns the entry for `id`, or the empty entry where it would be inserted. The capacity must be nonzero. */
static inline struct idmap_entry *idmap_probe(const struct idmap *map, uint32_t id) {
    size_t index = idmap_get_home_index(map, id);
    while (map->entries[index].id != id && map->entries[index].id != 0)
        index = (index + 1) & (map->capacity - 1);
    return &map->entries[index];
}

/* Looks up `id`. Returns false if it is absent, in which case `*value` is unspecified. */
static inline bool idmap_get(const struct idmap *map, uint32_t id, uint32_t *value) {
    if (map->capacity == 0)
        return false;
    const struct idmap_entry *entry = idmap_probe(map, id);
    *value = entry->value;
    return entry->id != 0;
}

/* Grows `map` to hold `count` entries in total. Returns false if allocation fails. */
MUST_USE bool idmap_reserve(struct idmap *map, size_t count);

/* Inserts or overwrites `id`. Returns false if allocation fails. */
MUST_USE bool idmap_put(struct idmap *map, uint32_t id, uint32_t value);

/* Removes `id` only if it still maps to `value`, since the relay may have reassigned the id. */
void idmap_remove(struct idmap *map, uint32_t id, uint32_t value);

/* Frees the entries and resets `map` to empty. */
void idmap_clear(struct idmap *map);

#endif

#include "proto/endpoint/idmap.h"

#include <stdlib.h>

enum { INITIAL_CAPACITY = 16 };

bool idmap_reserve(struct idmap *map, size_t count) {
    if (4 * count <= 3 * map->capacity)
        return true;
    struct idmap larger = {.capacity = MAX(map->capacity, (size_t)INITIAL_CAPACITY), .count = map->count};
    while (4 * count > 3 * larger.capacity)
        larger.capacity *= 2;
    larger.entries = calloc(larger.capacity, sizeof *larger.entries);
    if (larger.entries == NULL)
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->entries[i].id != 0)
            *idmap_probe(&larger, map->entries[i].id) = map->entries[i];
    free(map->entries);
    *map = larger;
    return true;
}

bool idmap_put(struct idmap *map, uint32_t id, uint32_t value) {
    if (!idmap_reserve(map, map->count + 1))
        return false;
    struct idmap_entry *entry = idmap_probe(map, id);
    map->count += entry->id == 0;
    *entry = (struct idmap_entry){id, value};
    return true;
}

void idmap_remove(struct idmap *map, uint32_t id, uint32_t value) {
    uint32_t current_value;
    if (!idmap_get(map, id, &current_value) || current_value != value)
        return;
    size_t mask = map->capacity - 1, hole = (size_t)(idmap_probe(map, id) - map->entries);
    /* Backward-shift deletion: move back each later entry whose probe sequence passes through the hole. */
    for (size_t index = (hole + 1) & mask; map->entries[index].id != 0; index = (index + 1) & mask) {
        if (((index - idmap_get_home_index(map, map->entries[index].id)) & mask) >= ((index - hole) & mask)) {
            map->entries[hole] = map->entries[index];
            hole = index;
        }
    }
    map->entries[hole] = (struct idmap_entry){0};
    map->count--;
}

void idmap_clear(struct idmap *map) {
    free(map->entries);
    *map = (struct idmap){0};
}

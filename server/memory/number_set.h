/* A sorted set of 32-bit numbers, stored as a sparse bitmap. Dense members use about 2 bits each, and an isolated
 * member 8 bytes. Zero-initialize before use; an empty set owns no memory. */
#ifndef THRONG_SERVER_MEMORY_NUMBER_SET_H
#define THRONG_SERVER_MEMORY_NUMBER_SET_H

#include <stdint.h>

#include "server/memory/budget.h"

enum { SET_WORD_BITS = 32 };

/* Bitmap of the SET_WORD_BITS numbers starting at `base`, a multiple of SET_WORD_BITS. `bits` may be 0. */
struct set_word {
    uint32_t base, bits;
};

struct number_set {
    struct set_word *words;
    uint32_t length, capacity;
    uint32_t empty_word_count;
};

/* Adds `number` to `set`. Returns false, with `set` unchanged, if allocation at `priority` fails. */
bool number_set_add(struct number_set *set, uint32_t number, enum alloc_priority priority);

/* Removes `number` from `set` if present. */
void number_set_remove(struct number_set *set, uint32_t number);

/* Removes all members and frees the memory of `set`. */
void number_set_clear(struct number_set *set);

/* Whether `number` is a member of `set`. */
bool number_set_contains(const struct number_set *set, uint32_t number);

/* Returns the index of the first word that covers `number` or higher numbers, or set->length if there is none. */
uint32_t number_set_seek(const struct number_set *set, uint32_t number);

/* Returns the smallest member that is at least `from`, or UINT32_MAX if there is none. */
uint32_t number_set_find_next(const struct number_set *set, uint32_t from);

static inline bool number_set_is_empty(const struct number_set *set) {
    return set->length == 0;
}

#endif

/* String similarity, for errors that suggest the intended word. */
#ifndef THRONG_COMMON_SPELLING_H
#define THRONG_COMMON_SPELLING_H

#include <stddef.h>

enum { SPELLING_MAX_LENGTH = 64 };

/* Returns how many insertions, deletions, substitutions and transpositions of adjacent bytes turn `typed` into `known`,
 * ignoring ASCII case. Only the first SPELLING_MAX_LENGTH bytes of `known` count. */
size_t spelling_get_distance(const char *typed, const char *known);

#endif

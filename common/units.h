/* Parses and formats counts, sizes, durations and booleans, for flags and settings. */
#ifndef THRONG_COMMON_UNITS_H
#define THRONG_COMMON_UNITS_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

enum unit {
    UNIT_COUNT,   /* 250, or 10K, 2M, 1G in powers of 1,000 */
    UNIT_BYTES,   /* 1500, or 64K, 256M, 1.5G in powers of 1,024; KB and KiB mean K */
    UNIT_MILLIS,  /* 250ms, 1.5s, 10m, 12h, 90d; only 0 needs no unit */
    UNIT_BOOLEAN, /* on, off, true, false, yes, no, 1, 0 */
};

enum { UNITS_TEXT_MAX = 32 };

/* Parses `text`, case-insensitively, as a `unit` from `min` to `max`. On failure, returns false, leaves *value
 * unchanged and describes the accepted values in `error`. */
bool units_parse(enum unit unit, const char *text, uint64_t min, uint64_t max, uint64_t *value, struct error *error);

/* Formats `value` into `text` so that units_parse yields exactly `value`, and returns `text`. Sizes and durations use
 * the largest suffix that divides `value`. */
const char *units_format(enum unit unit, uint64_t value, char text[UNITS_TEXT_MAX]);

#endif

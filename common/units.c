#include "common/units.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct suffix {
    const char *text;
    uint64_t scale;
};

/* Suffixes in descending order of scale. The spelling that units_format writes precedes its synonyms. */
static const struct suffix count_suffixes[] = {{"G", 1000000000}, {"M", 1000000}, {"K", 1000}, {"", 1}, {0}};
static const struct suffix byte_suffixes[] = {{"G", 1 << 30},   {"GB", 1 << 30},  {"GiB", 1 << 30}, {"M", 1 << 20},
                                              {"MB", 1 << 20},  {"MiB", 1 << 20}, {"K", 1 << 10},   {"KB", 1 << 10},
                                              {"KiB", 1 << 10}, {"", 1},          {"B", 1},         {0}};
static const struct suffix duration_suffixes[] = {{"d", 86400000}, {"h", 3600000}, {"m", 60000},
                                                  {"s", 1000},     {"ms", 1},      {0}};
static const struct suffix boolean_keywords[] = {{"on", 1},    {"true", 1}, {"yes", 1}, {"1", 1}, {"off", 0},
                                                 {"false", 0}, {"no", 0},   {"0", 0},   {0}};

static const struct {
    const struct suffix *suffixes;
    const char *expected;
} units[] = {
    [UNIT_COUNT] = {count_suffixes, "a whole number, such as 250 or 10K"},
    [UNIT_BYTES] = {byte_suffixes, "a size, such as 1500, 64K, 256M or 1G"},
    [UNIT_MILLIS] = {duration_suffixes, "a time with its unit, such as 250ms, 10s, 5m, 12h or 90d"},
    [UNIT_BOOLEAN] = {boolean_keywords, "on or off"},
};

static const struct suffix *find_suffix(enum unit unit, const char *text) {
    for (const struct suffix *suffix = units[unit].suffixes; suffix->text != NULL; suffix++)
        if (strcasecmp(suffix->text, text) == 0)
            return suffix;
    return NULL;
}

/* Parses a decimal number with an optional fraction and a suffix of `unit`. Returns false on a syntax error. A value
 * that overflows 64 bits saturates outside every valid range. */
static bool parse_number(enum unit unit, const char *text, unsigned __int128 *number) {
    const unsigned __int128 too_large = (unsigned __int128)1 << 64;
    unsigned __int128 digits = 0;
    uint64_t divisor = 1;
    const char *c = text;
    for (; *c >= '0' && *c <= '9'; c++)
        digits = digits >= too_large ? too_large : digits * 10 + (unsigned)(*c - '0');
    if (c == text)
        return false;
    if (*c == '.')
        for (c++; *c >= '0' && *c <= '9' && divisor < 1000000; c++, divisor *= 10)
            digits = digits * 10 + (unsigned)(*c - '0');
    c += strspn(c, " ");
    if (digits == 0 && *c == '\0') {
        *number = 0;
        return true;
    }
    const struct suffix *suffix = find_suffix(unit, c);
    /* "1.000" is one or a thousand depending on locale, so a fraction requires a suffix whose scale exceeds 1. */
    if (suffix == NULL || (divisor > 1 && suffix->scale == 1))
        return false;
    *number = digits * suffix->scale / divisor;
    return true;
}

bool units_parse(enum unit unit, const char *text, uint64_t min, uint64_t max, uint64_t *value, struct error *error) {
    unsigned __int128 number = 0;
    const struct suffix *keyword = unit == UNIT_BOOLEAN ? find_suffix(unit, text) : NULL;
    if (keyword != NULL)
        number = keyword->scale;
    else if (unit == UNIT_BOOLEAN || !parse_number(unit, text, &number))
        return error_set(error, "\"%.60s\" is not %s", text, units[unit].expected);
    if (number < min || number > max) {
        char min_text[UNITS_TEXT_MAX], max_text[UNITS_TEXT_MAX];
        return error_set(error, "%.60s is out of range; use %s to %s", text, units_format(unit, min, min_text),
                         units_format(unit, max, max_text));
    }
    *value = (uint64_t)number;
    return true;
}

const char *units_format(enum unit unit, uint64_t value, char text[UNITS_TEXT_MAX]) {
    if (unit == UNIT_BOOLEAN) {
        snprintf(text, UNITS_TEXT_MAX, "%s", value ? "on" : "off");
    } else if (unit == UNIT_COUNT || value == 0) {
        snprintf(text, UNITS_TEXT_MAX, "%" PRIu64, value);
    } else {
        const struct suffix *suffix = units[unit].suffixes;
        while (value % suffix->scale != 0)
            suffix++;
        snprintf(text, UNITS_TEXT_MAX, "%" PRIu64 "%s", value / suffix->scale, suffix->text);
    }
    return text;
}

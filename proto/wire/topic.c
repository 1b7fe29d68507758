#include "proto/wire/topic.h"

#include <string.h>

#include "common/utf8.h"

/* Returns the length of the UTF-8 character at `bytes`, or 0 if it is malformed or a control character. */
static size_t get_printable_length(const uint8_t *bytes, size_t remaining) {
    uint32_t code_point;
    size_t length = utf8_decode(bytes, remaining, &code_point);
    return length == 0 || utf8_is_control(code_point) ? 0 : length;
}

/* Applies the checks common to topics and filters. Returns NULL or a static error text. */
static const char *get_text_error(struct byte_span text) {
    if (text.length == 0)
        return "is empty; give at least one character";
    if (text.length > TOPIC_MAX_BYTES)
        return "is longer than 480 bytes; shorten it";
    size_t levels = 1;
    for (size_t offset = 0, length; offset < text.length; offset += length) {
        length = text.data[offset] >= ' ' && text.data[offset] <= '~'
                     ? 1
                     : get_printable_length(text.data + offset, text.length - offset);
        if (length == 0)
            return "has a control character, or is not UTF-8; use printable text";
        levels += text.data[offset] == '/';
    }
    return levels > TOPIC_MAX_LEVELS ? "has more than 32 levels; use fewer slashes" : NULL;
}

static bool has_wildcard(struct byte_span text) {
    return memchr(text.data, '+', text.length) != NULL || memchr(text.data, '#', text.length) != NULL;
}

const char *topic_get_error(struct byte_span topic) {
    const char *error = get_text_error(topic);
    return error == NULL && has_wildcard(topic) ? "has + or #, which only a filter may have; name one topic" : error;
}

const char *filter_get_error(struct byte_span filter) {
    const char *error = get_text_error(filter);
    struct byte_span levels[TOPIC_MAX_LEVELS];
    for (size_t i = 0, count = error == NULL ? topic_split_levels(filter, levels) : 0; i < count; i++) {
        if (levels[i].length > 1 && has_wildcard(levels[i]))
            return "has + or # beside other characters; give each wildcard a level of its own, as in a/+/b";
        if (level_is_wildcard(levels[i], '#') && i + 1 < count)
            return "has # before its last level; use + there";
    }
    return error;
}

/* Removes and returns the first level of `*remaining`, whose data becomes NULL after the last level. */
static struct byte_span pop_level(struct byte_span *remaining) {
    struct byte_span level = *remaining;
    const uint8_t *slash = memchr(level.data, '/', level.length);
    *remaining = (struct byte_span){NULL, 0};
    if (slash != NULL) {
        *remaining = (struct byte_span){slash + 1, level.length - (size_t)(slash + 1 - level.data)};
        level.length = (size_t)(slash - level.data);
    }
    return level;
}

size_t topic_split_levels(struct byte_span text, struct byte_span levels[TOPIC_MAX_LEVELS]) {
    size_t count = 0;
    while (text.data != NULL && count < TOPIC_MAX_LEVELS)
        levels[count++] = pop_level(&text);
    return count;
}

/* Returns whether `level` equals `pattern`. If `name` is not empty, %n in `pattern` expands to it. */
static bool level_equals(struct byte_span pattern, struct byte_span name, struct byte_span level) {
    size_t offset = 0;
    for (size_t i = 0; i < pattern.length; i++) {
        struct byte_span expected = {pattern.data + i, 1};
        if (name.length > 0 && pattern.data[i] == '%' && i + 1 < pattern.length && pattern.data[i + 1] == 'n') {
            expected = name;
            i++;
        }
        if (expected.length > level.length - offset || memcmp(expected.data, level.data + offset, expected.length) != 0)
            return false;
        offset += expected.length;
    }
    return offset == level.length;
}

/* Returns whether some topic matches both `pattern`, with %n expanded to `name`, and `other`. A topic acts as a filter
 * that matches only itself. */
static bool filters_overlap(struct byte_span pattern, struct byte_span name, struct byte_span other) {
    if (topic_is_reserved(pattern) != topic_is_reserved(other))
        return false;
    while (pattern.data != NULL && other.data != NULL) {
        struct byte_span a = pop_level(&pattern), b = pop_level(&other);
        if (level_is_wildcard(a, '#') || level_is_wildcard(b, '#'))
            return true;
        if (!level_is_wildcard(a, '+') && !level_is_wildcard(b, '+') && !level_equals(a, name, b))
            return false;
    }
    return (pattern.data == NULL || level_is_wildcard(pattern, '#')) &&
           (other.data == NULL || level_is_wildcard(other, '#'));
}

bool filter_matches(struct byte_span filter, struct byte_span topic) {
    return filters_overlap(filter, (struct byte_span){NULL, 0}, topic);
}

bool rights_read_entry(struct byte_span rights, size_t *offset, enum topic_operation *operation,
                       struct byte_span *filter) {
    const uint8_t *end = *offset < rights.length ? memchr(rights.data + *offset, '\0', rights.length - *offset) : NULL;
    if (end == NULL || end == rights.data + *offset)
        return false;
    *operation = rights.data[*offset];
    *filter = (struct byte_span){rights.data + *offset + 1, (size_t)(end - rights.data) - *offset - 1};
    *offset += filter->length + 2;
    return true;
}

struct byte_span rights_get_effective(struct byte_span explicit_rights, bool may_send_to_anyone) {
    static const uint8_t all[] = "p#\0s#", own_name[] = "p%n/#\0s%n/#";
    if (explicit_rights.length > 0)
        return explicit_rights;
    return may_send_to_anyone ? (struct byte_span){all, sizeof all} : (struct byte_span){own_name, sizeof own_name};
}

bool rights_allow(struct byte_span rights, enum topic_operation operation, struct byte_span name,
                  struct byte_span text) {
    enum topic_operation entry_operation;
    struct byte_span filter;
    for (size_t offset = 0; rights_read_entry(rights, &offset, &entry_operation, &filter);)
        if (entry_operation == operation && filters_overlap(filter, name, text))
            return true;
    return false;
}

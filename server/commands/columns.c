/* A packed string has one line for each rights column, in which each value is followed by a space. */
#include "server/commands/columns.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/bytes.h"
#include "common/spelling.h"
#include "proto/wire/topic.h"

enum { LONG_HEADING_LENGTH = 8 }; /* a heading this long may be misspelt by two edits, and a shorter one by one */

static const struct {
    const char *heading;
    const char *normalized;
    const char *stem; /* a normalized heading that starts with this was probably meant as this column */
} columns[COLUMN_COUNT] = {
    [COLUMN_SEND_TO] = {"send-to", "sendto", "send"},
    [COLUMN_PUBLISH] = {"publish", "publish", "publish"},
    [COLUMN_SUBSCRIBE] = {"subscribe", "subscribe", "subscri"},
    [COLUMN_STORE] = {"store", "store", "storeacc"},
    [COLUMN_GROUP] = {"group", "group", "group"},
    [COLUMN_PUBKEY] = {"pubkey", "pubkey", "publickey"},
};

/* Normalized headings that a user may expect to restrict a credential. */
static const char *const unsupported_headings[] = {"backpressure", "expires",   "permissions", "rights",
                                                   "sessions",     "temporary", "topics"};

/* Keeps the ASCII letters and digits of `heading`, in lower case. */
static void normalize_heading(const char *heading, char normalized[CSV_CELL_BYTES]) {
    for (; *heading != '\0'; heading++)
        if (isalnum((unsigned char)*heading))
            *normalized++ = (char)tolower((unsigned char)*heading);
    *normalized = '\0';
}

static bool check_unused_heading(const char *heading, const size_t indexes[COLUMN_COUNT], struct error *error) {
    char normalized[CSV_CELL_BYTES];
    normalize_heading(heading, normalized);
    for (size_t column = 0; column < COLUMN_COUNT; column++) {
        size_t max_distance = strlen(columns[column].normalized) >= LONG_HEADING_LENGTH ? 2 : 1;
        if (indexes[column] == COLUMN_ABSENT &&
            (strncmp(normalized, columns[column].stem, strlen(columns[column].stem)) == 0 ||
             spelling_get_distance(normalized, columns[column].normalized) <= max_distance))
            return error_set(error, "the heading \"%.60s\" resembles \"%s\"; rename it, or add --literal to ignore it",
                             heading, columns[column].heading);
    }
    for (size_t i = 0; i < COUNT_OF(unsupported_headings); i++)
        if (strcmp(normalized, unsupported_headings[i]) == 0)
            return error_set(error,
                             "the column \"%.60s\" would have no effect: a table sets only group, pubkey, send-to, "
                             "publish, subscribe and store; use a flag instead, or add --literal to ignore it",
                             heading);
    return true;
}

bool columns_find_indexes(const struct csv_row *headings, size_t name_index, bool strict, size_t indexes[COLUMN_COUNT],
                          struct error *error) {
    for (size_t column = 0; column < COLUMN_COUNT; column++)
        indexes[column] = COLUMN_ABSENT;
    for (size_t index = 0; index < headings->count; index++) {
        char normalized[CSV_CELL_BYTES];
        normalize_heading(headings->cells[index], normalized);
        for (size_t column = 0; index != name_index && column < COLUMN_COUNT; column++) {
            if (strcmp(normalized, columns[column].normalized) != 0)
                continue;
            if (indexes[column] != COLUMN_ABSENT)
                return error_set(error, "two columns are headed \"%s\"; rename one", columns[column].heading);
            indexes[column] = index;
        }
    }
    for (size_t index = 0; strict && index < headings->count; index++)
        if (index != name_index && !check_unused_heading(headings->cells[index], indexes, error))
            return false;
    return true;
}

/* `value_index` is the position of `value` in its cell. */
static bool check_value(enum column column, const char *value, size_t value_index, bool strict, struct error *error) {
    if (column == COLUMN_STORE)
        return (value_index == 0 && rights_is_store_access(value)) ||
               error_set(error,
                         "\"%.60s\" is not allowed; write one of none, read, write and own, or rename the column",
                         value);
    if (value_index == CLI_MAX_LIST)
        return error_set(error, "the cell has more than %d values; remove some", CLI_MAX_LIST);
    if (strpbrk(value, ",;") != nullptr && (strict || column == COLUMN_SEND_TO))
        return error_set(error, "\"%.60s\" has a comma or semicolon; separate values with spaces%s", value,
                         column == COLUMN_SEND_TO ? "" : ", or add --literal if that is one filter");
    if (column == COLUMN_SEND_TO)
        return name_parse(value, strlen(value), (char[NAME_BYTES]){}, error);
    const char *reason = filter_get_error(byte_span_from_string(value));
    return reason == nullptr || error_set(error, "the filter \"%.60s\" %s", value, reason);
}

/* Writes the line for `cell` at *output, which it advances. That takes at most strlen(cell) + 2 bytes. */
static bool pack_cell(enum column column, const char *cell, bool strict, char **output, struct error *error) {
    char copy[CSV_CELL_BYTES], *position;
    if (strlen(cell) >= CSV_CELL_BYTES - 1)
        return error_set(error, "the cell is longer than %d bytes; remove some values", CSV_CELL_BYTES - 2);
    memcpy(copy, cell, strlen(cell) + 1);
    for (char *no_break_space = copy; (no_break_space = strstr(no_break_space, "\xc2\xa0")) != nullptr;)
        memset(no_break_space, ' ', 2);
    size_t value_index = 0;
    for (const char *value; (value = strtok_r(value_index == 0 ? copy : nullptr, " \t\r\n", &position)) != nullptr;) {
        if (!check_value(column, value, value_index++, strict, error))
            return false;
        *output = stpcpy(stpcpy(*output, value), " ");
    }
    *(*output)++ = '\n';
    return true;
}

bool columns_pack_rights(const struct csv_row *row, const size_t indexes[COLUMN_COUNT], bool strict, char **packed,
                         struct error *error) {
    char text[COLUMN_RIGHTS_COUNT * CSV_CELL_BYTES], *end = text;
    *packed = nullptr;
    for (enum column column = 0; column < COLUMN_RIGHTS_COUNT; column++) {
        if (!pack_cell(column, csv_get_cell(row, indexes[column]), strict, &end, error)) {
            error_prefix(error, "%s", columns[column].heading);
            return false;
        }
    }
    return end - text == COLUMN_RIGHTS_COUNT || (*packed = strndup(text, (size_t)(end - text))) != nullptr ||
           error_set(error, "out of memory");
}

bool columns_has_send_to(const char *packed) {
    static_assert(COLUMN_SEND_TO == 0);
    return packed != nullptr && packed[0] != '\n';
}

void columns_unpack_rights(const char *packed, const struct rights_flags *defaults, struct row_rights *rights) {
    struct rights_flags *flags = &rights->flags;
    *flags = *defaults;
    if (packed == nullptr)
        return;
    struct cli_list store = {};
    struct cli_list *lists[COLUMN_RIGHTS_COUNT] = {[COLUMN_SEND_TO] = &flags->send_to,
                                                   [COLUMN_PUBLISH] = &flags->publish,
                                                   [COLUMN_SUBSCRIBE] = &flags->subscribe,
                                                   [COLUMN_STORE] = &store};
    char *position = memcpy(rights->values, packed, strlen(packed) + 1);
    for (size_t column = 0; column < COLUMN_RIGHTS_COUNT; column++, position++) {
        struct cli_list *list = lists[column];
        if (*position != '\n')
            list->count = 0;
        while (*position != '\n')
            list->items[list->count++] = strsep(&position, " ");
    }
    if (store.count > 0)
        flags->store = store.items[0];
}

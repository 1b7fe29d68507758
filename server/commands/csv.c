#include "server/commands/csv.h"

#include <csv.h>

#include "common/bytes.h"

struct row_state {
    struct csv_row *row;
    size_t column;
    bool is_complete, has_too_many_columns;
};

struct csv_span csv_trim_span(struct csv_span text) {
    static const char *const spaces[] = {" ", "\t", "\r", "\n", "\xc2\xa0", "\xef\xbb\xbf"};
    for (bool trimmed = true; trimmed;) {
        trimmed = false;
        for (size_t i = 0; i < COUNT_OF(spaces); i++) {
            size_t size = strlen(spaces[i]);
            if ((size_t)(text.end - text.start) < size)
                continue;
            if (memcmp(text.start, spaces[i], size) == 0)
                text.start += size;
            else if (memcmp(text.end - size, spaces[i], size) == 0)
                text.end -= size;
            else
                continue;
            trimmed = true;
        }
    }
    return text;
}

bool csv_read_line(struct csv_cursor *cursor, struct csv_span *line) {
    if (cursor->next == cursor->end)
        return false;
    const char *line_end = cursor->next;
    while (line_end < cursor->end && *line_end != '\n' && *line_end != '\r')
        line_end++;
    *line = (struct csv_span){cursor->next, line_end};
    cursor->next =
        line_end + (line_end < cursor->end) + (cursor->end - line_end >= 2 && memcmp(line_end, "\r\n", 2) == 0);
    cursor->line++;
    return true;
}

static void on_cell(void *bytes, size_t length, void *opaque) {
    struct row_state *state = opaque;
    struct csv_span text = csv_trim_span((struct csv_span){bytes, (const char *)bytes + length});
    size_t column = state->column++, cell_length = MIN((size_t)(text.end - text.start), (size_t)CSV_CELL_BYTES - 1);
    if (column >= CSV_MAX_COLUMNS) {
        state->has_too_many_columns |= cell_length > 0;
        return;
    }
    memcpy(state->row->cells[column], text.start, cell_length);
    state->row->cells[column][cell_length] = '\0';
    if (cell_length > 0)
        state->row->count = column + 1;
}

static void on_row_end(int terminator, void *state) {
    (void)terminator;
    ((struct row_state *)state)->is_complete = true;
}

bool csv_read_row(struct csv_cursor *cursor, char separator, struct csv_row *row, struct error *error) {
    struct csv_parser parser;
    struct row_state state = {.row = row};
    row->line = cursor->line + 1;
    row->count = 0;
    /* Without CSV_STRICT, a stray quote would silently merge the following rows into one cell. */
    csv_init(&parser, CSV_STRICT | CSV_REPALL_NL);
    csv_set_delim(&parser, (unsigned char)separator);
    bool is_valid = true;
    for (struct csv_span line; is_valid && !state.is_complete && csv_read_line(cursor, &line);) {
        size_t length = (size_t)(line.end - line.start);
        is_valid = csv_parse(&parser, line.start, length, on_cell, on_row_end, &state) == length &&
                   csv_parse(&parser, "\n", 1, on_cell, on_row_end, &state) == 1;
    }
    csv_free(&parser);
    if (!is_valid || !state.is_complete)
        return error_set(error, "a quotation mark is out of place or is never closed; put the whole cell in quotes, "
                                "and double each one inside it");
    return !state.has_too_many_columns ||
           error_set(error, "the row has more than %d columns; remove those that are not needed", CSV_MAX_COLUMNS);
}

/* Reads CSV as spreadsheets export it: optionally quoted cells, separated by commas, semicolons or tabs. */
#ifndef THRONG_SERVER_COMMANDS_CSV_H
#define THRONG_SERVER_COMMANDS_CSV_H

#include <stddef.h>

#include "common/error.h"

#define CSV_SEPARATORS ",;\t"

enum { CSV_MAX_COLUMNS = 256, CSV_CELL_BYTES = 4160 }; /* a cell holds 64 names of the maximum length */

/* A position in the input text. */
struct csv_cursor {
    const char *next, *end;
    unsigned line; /* the number of the last line read */
};

struct csv_span {
    const char *start, *end;
};

struct csv_row {
    unsigned line;
    size_t count;                                /* up to the last cell that is not empty */
    char cells[CSV_MAX_COLUMNS][CSV_CELL_BYTES]; /* trimmed; a longer one is truncated */
};

/* Returns `text` without surrounding whitespace, including no-break spaces and a BOM. */
struct csv_span csv_trim_span(struct csv_span text);

/* Reads the next `line`, without its LF, CRLF or CR. Returns false at the end. */
bool csv_read_line(struct csv_cursor *cursor, struct csv_span *line);

/* Parses the row at `cursor`, which must not be at the end. A quoted cell may span lines. Fails on invalid quoting or
 * more than CSV_MAX_COLUMNS columns. */
bool csv_read_row(struct csv_cursor *cursor, char separator, struct csv_row *row, struct error *error);

/* Returns the cell of `row` at `column`, or "" if there is none. */
static inline const char *csv_get_cell(const struct csv_row *row, size_t column) {
    return column < row->count ? row->cells[column] : "";
}

#endif

/* A table of text and numbers that can be rendered as plain text, HTML, CSV or JSON. Cells are appended in row-major
 * order. */
#ifndef THRONG_LOADTEST_REPORT_TABLE_H
#define THRONG_LOADTEST_REPORT_TABLE_H

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/error.h"
#include "loadtest/report/stats.h"

struct table;

/* Creates a table from a NULL-terminated list of column headings. `caption` may be NULL. All strings are copied. */
__attribute__((sentinel)) struct table *table_new(const char *caption, ...);

/* Frees `table`. Accepts NULL. */
void table_free(struct table *table);

/* Appends a column with a printf-formatted heading. Must be called before the first cell is added. */
__attribute__((format(printf, 2, 3))) void table_add_column(struct table *table, const char *format, ...);

/* Appends a cell of printf-formatted text. */
__attribute__((format(printf, 2, 3))) void table_add_text(struct table *table, const char *format, ...);

/* Appends a numeric cell. NAN is shown as "-", and is empty in CSV. */
void table_add_number(struct table *table, double value);

/* Appends a cell with a mean and its margin. A NAN mean is shown as "-", and is empty in CSV. */
void table_add_estimate(struct table *table, struct estimate estimate);

/* Prints `table` as aligned plain text, with numeric columns right-aligned. */
void table_print(const struct table *table, FILE *out);

/* Prints `table` as an HTML fragment, with all text escaped. */
void table_print_html(const struct table *table, FILE *out);

/* Prints `table` as RFC 4180 CSV, with numbers unrounded. Each column of estimates is followed by a column of margins.
 * Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe. */
void table_print_csv(const struct table *table, FILE *out);

/* Atomically replaces the file at `path` with the output of table_print_csv. */
bool table_save_csv(const struct table *table, const char *path, struct error *error);

/* Returns a new JSON array with one object per row, keyed by the headings. */
json_t *table_to_json(const struct table *table);

#endif

/* String formatting for reports. All code in this directory exits with a message when an allocation fails. */
#ifndef THRONG_LOADTEST_REPORT_TEXT_H
#define THRONG_LOADTEST_REPORT_TEXT_H

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/array.h"
#include "common/error.h"
#include "loadtest/report/stats.h"

enum { TEXT_NUMBER_MAX = 80 };

/* Returns `memory`, the result of an allocation. Exits with an out-of-memory message if it is NULL. */
__attribute__((returns_nonnull)) void *exit_if_null(void *memory);

/* Appends `value` to a heap array managed by ARRAY_RESERVE, and increments `count`. Exits if allocation fails. */
#define APPEND_OR_EXIT(items, count, capacity, value)                                                                  \
    do {                                                                                                               \
        exit_if_null(ARRAY_RESERVE(items, capacity, (count) + 1) ? (void *)(items) : nullptr);                         \
        (items)[(count)++] = (value);                                                                                  \
    } while (0)

/* Returns a printf-formatted string, which the caller frees. Control characters and invalid UTF-8 bytes become '?'. */
__attribute__((format(printf, 1, 2))) char *text_format(const char *format, ...);

/* The va_list variant of text_format. */
__attribute__((format(printf, 1, 0))) char *text_vformat(const char *format, va_list arguments);

/* Formats `value` into `text` and returns `text`. Uses three significant digits or all integer digits, with thousands
 * separators: "0.0123", "45.6", "1,234,567". NAN gives "-". */
const char *text_format_number(double value, char text[TEXT_NUMBER_MAX]);

/* Formats `estimate` into `text` as "45.6 ± 1.2" and returns `text`. Omits a margin that is zero or unknown. */
const char *text_format_estimate(struct estimate estimate, char text[TEXT_NUMBER_MAX]);

/* Writes `text`, escaped for use in an HTML element or a quoted attribute. */
void text_write_html_escaped(FILE *out, const char *text);

/* A growable in-memory string. Write to `stream` between text_buffer_open and text_buffer_finish or
 * text_buffer_save. */
struct text_buffer {
    FILE *stream;
    char *text;
    size_t length;
};

/* Initialises `buffer` and opens its stream. */
void text_buffer_open(struct text_buffer *buffer);

/* Closes the stream of `buffer` and returns its contents, which the caller frees. */
char *text_buffer_finish(struct text_buffer *buffer);

/* Closes `buffer`, atomically replaces the file at `path` with its contents, and frees them. */
bool text_buffer_save(struct text_buffer *buffer, const char *path, struct error *error);

#endif

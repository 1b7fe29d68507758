/* Human-readable error messages. Each states the subject, the cause and then the fix. */
#ifndef THRONG_COMMON_ERROR_H
#define THRONG_COMMON_ERROR_H

#include <stdbool.h>

enum { ERROR_TEXT_MAX = 640 };

struct error {
    char text[ERROR_TEXT_MAX];
};

/* Formats the message into `error`. Truncates it to fit ERROR_TEXT_MAX and replaces each control character with '?'. */
__attribute__((format(printf, 2, 3))) void error_format(struct error *error, const char *format, ...);

/* Prepends the formatted context and ": " to the message in `error`. */
__attribute__((format(printf, 2, 3))) void error_prefix(struct error *error, const char *format, ...);

/* Calls error_format and evaluates to false, for `return error_set(error, ...)`. */
#define error_set(...) (error_format(__VA_ARGS__), error_return_false())

static inline bool error_return_false(void) {
    return false;
}

#endif

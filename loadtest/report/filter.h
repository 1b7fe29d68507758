/* Runs an external program as a filter from stdin to stdout, without a shell. */
#ifndef THRONG_LOADTEST_REPORT_FILTER_H
#define THRONG_LOADTEST_REPORT_FILTER_H

#include <stddef.h>

#include "common/error.h"

/* Runs `arguments[0]`, searched on PATH, with `length` bytes of `input` as stdin. Returns its stdout, which the caller
 * frees, or NULL if it could not start or exited non-zero. `package` is the Debian package that the error suggests. */
char *filter_run(const char *package, char *const arguments[], const void *input, size_t length, struct error *error);

#endif

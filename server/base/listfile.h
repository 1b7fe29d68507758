/* A text list whose truncation is detectable: a "format 1" line, one entry per line, then an "end" line. */
#ifndef THRONG_SERVER_BASE_LISTFILE_H
#define THRONG_SERVER_BASE_LISTFILE_H

#include <stdint.h>
#include <stdio.h>

#include "common/textfile.h"

/* Calls `handler` for each entry of the file `path`. If this returns false, discard whatever `handler` collected. */
bool listfile_read(const char *path, size_t max_bytes, textfile_line_fn *handler, void *context, struct error *error);

/* The length and hash of a file up to its "end" line, so that a list that was only appended to need not be parsed
 * again. Zero-initialize it. */
struct listfile_checkpoint {
    size_t length;
    uint8_t hash[32];
};

/* Calls `handler` for the entries after `checkpoint`, and advances `checkpoint`. Fails if the content before
 * `checkpoint` has changed, and may fail if another program wrote the file; then retry with a zeroed checkpoint. */
bool listfile_read_incremental(const char *path, size_t max_bytes, struct listfile_checkpoint *checkpoint,
                               textfile_line_fn *handler, void *context, struct error *error);

/* Atomically replaces the file `path`. `comment` is its first line; `print` writes the entries, each with its
 * newline. */
bool listfile_write(const char *path, const char *comment, void (*print)(FILE *out, const void *context),
                    const void *context, struct error *error);

struct listfile_append_options {
    const char *comment; /* `comment`, `print` and `context` are as for listfile_write */
    void (*print)(FILE *out, const void *context);
    const void *context;
    size_t max_bytes;
    const char *full_hint; /* the fix to suggest if the file would exceed `max_bytes` */
};

/* Appends entries to a list that the caller has validated, replacing the file atomically. `checkpoint` may be NULL; if
 * it was at the end of the list, it advances past the new entries. */
bool listfile_append(const char *path, const struct listfile_append_options *options,
                     struct listfile_checkpoint *checkpoint, struct error *error);

#endif

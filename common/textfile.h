/* Reads, parses and atomically writes all user-editable files: settings, profiles, keys and name lists. */
#ifndef THRONG_COMMON_TEXTFILE_H
#define THRONG_COMMON_TEXTFILE_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "common/error.h"

enum { TEXTFILE_MAX_LINE = 190 }; /* inih silently splits a line after 199 bytes */

struct textfile {
    char *text; /* NUL-terminated */
    size_t length;
};

/* Reads the whole file or pipe at `path` into a buffer of `max_bytes` + 1 bytes. On success the caller must call
 * textfile_free. Returns false and sets `error` on an I/O error or if the input exceeds `max_bytes`. */
bool textfile_read(const char *path, size_t max_bytes, struct textfile *file, struct error *error);

/* Wipes and frees the text of `file`. */
void textfile_free(struct textfile *file);

/* Callback for one line. Returning false stops parsing, and `error` is then prefixed with "source_name:line". */
typedef bool textfile_line_fn(void *context, const char *line, struct error *error);

/* Callback for one INI setting. Returning false stops parsing, and `error` is then prefixed with "source_name:line". */
typedef bool textfile_setting_fn(void *context, const char *section, const char *key, const char *value,
                                 struct error *error);

/* Hands over each line, less its line end (LF, CRLF or CR), a UTF-8 BOM, the space around it, and a comment that
 * starts the line or follows a space with # or ;. Empty lines are skipped. Overlong lines, and invalid UTF-8
 * outside comments, are errors. */
bool textfile_parse_lines(const char *source_name, const char *text, size_t length, textfile_line_fn *handler,
                          void *context, struct error *error);

/* Parses `text` as INI, normalizing lines as textfile_parse_lines does, and calls `handler` for each setting. Sections
 * and keys are lowercased, and values are unquoted. Returns false and sets `error` at the first invalid line. */
bool textfile_parse_settings(const char *source_name, const char *text, size_t length, textfile_setting_fn *handler,
                             void *context, struct error *error);

enum textfile_write_mode {
    TEXTFILE_CREATE,          /* fail if the path exists */
    TEXTFILE_REPLACE,         /* replace any existing file */
    TEXTFILE_REPLACE_NO_SYNC, /* replace without fsync: for many files, followed by one syncfs */
};

/* Atomically writes `text` to `path` with permissions `mode`: readers see either the old file or the complete new one.
 * Returns false and sets `error` on failure. */
bool textfile_write(const char *path, const char *text, size_t length, mode_t mode, enum textfile_write_mode write_mode,
                    struct error *error);

/* Syncs the directory that contains `path`, so that creating, renaming or removing `path` survives a power failure. */
bool textfile_sync_parent(const char *path, struct error *error);

#endif

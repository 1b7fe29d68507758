#include "common/textfile.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <ini.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/retry.h"
#include "common/utf8.h"

bool textfile_read(const char *path, size_t max_bytes, struct textfile *file, struct error *error) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_set(error, "cannot read %s: %s", path, strerror(errno));
    /* A single allocation, because realloc would leave copies of secrets in freed memory. Untouched pages are never
     * resident. */
    *file = (struct textfile){.text = malloc(max_bytes + 1)};
    ssize_t bytes_read = file->text != NULL ? 1 : -1;
    while (bytes_read > 0 && file->length <= max_bytes) {
        bytes_read = RETRY_ON_EINTR(read(fd, file->text + file->length, max_bytes + 1 - file->length));
        file->length += bytes_read > 0 ? (size_t)bytes_read : 0;
    }
    if (bytes_read < 0)
        error_format(error, "cannot read %s: %s", path, strerror(errno));
    else if (bytes_read > 0)
        error_format(error, "%s is larger than %zu bytes; check that it is the right file", path, max_bytes);
    else
        file->text[file->length] = '\0';
    close(fd);
    if (bytes_read != 0)
        textfile_free(file);
    return bytes_read == 0;
}

void textfile_free(struct textfile *file) {
    if (file->text != NULL)
        sodium_memzero(file->text, file->length);
    free(file->text);
    *file = (struct textfile){0};
}

/* Parser state for one text. */
struct line_cursor {
    const char *next, *end;
    unsigned line_number;
    bool failed;
    struct error *error;
    textfile_setting_fn *handler;
    void *context;
};

/* Returns the byte length of the whitespace character at `text` (space, tab, no-break space or BOM), or 0 if there is
 * none. */
static size_t get_whitespace_length(const char *text, const char *end) {
    if (text < end && *text > ' ' && *text < 0x7f)
        return 0;
    if (utf8_get_bom_length(text, (size_t)(end - text)) > 0)
        return 3;
    if (end - text >= 2 && memcmp(text, "\xc2\xa0", 2) == 0)
        return 2;
    return text < end && (*text == ' ' || *text == '\t');
}

/* Returns the first CR or LF in `text`, or `end`. Scans 256 bytes at a time to stay linear on a file that has only one
 * of the two. */
static const char *find_line_end(const char *text, const char *end) {
    for (size_t length; (length = MIN((size_t)(end - text), (size_t)256)) > 0; text += length) {
        const char *line_feed = memchr(text, '\n', length);
        const char *carriage_return = memchr(text, '\r', line_feed != NULL ? (size_t)(line_feed - text) : length);
        if (carriage_return != NULL || line_feed != NULL)
            return carriage_return != NULL ? carriage_return : line_feed;
    }
    return end;
}

/* Copies the next line into `line`, with whitespace collapsed and any comment removed. Returns false at the end of the
 * text, or on an error, which sets cursor->failed. */
static bool read_next_line(struct line_cursor *cursor, char line[TEXTFILE_MAX_LINE + 1]) {
    if (cursor->failed || cursor->next == cursor->end)
        return false;
    cursor->line_number++;
    const char *c = cursor->next, *line_end = find_line_end(c, cursor->end);
    cursor->next = line_end + (line_end < cursor->end) +
                   (cursor->end - line_end >= 2 && line_end[0] == '\r' && line_end[1] == '\n');
    if (memchr(c, '\0', (size_t)(line_end - c)) != NULL) {
        cursor->failed = true;
        return error_set(cursor->error, "this is UTF-16 or binary, not plain text; save the file as UTF-8");
    }
    size_t length = 0;
    bool after_space = true;
    for (; c < line_end && !(after_space && (*c == '#' || *c == ';')); c++) {
        size_t space_length = get_whitespace_length(c, line_end);
        if (space_length > 0) {
            c += space_length - 1;
            after_space = true;
            continue;
        }
        bool needs_separator = after_space && length > 0;
        if (length + needs_separator >= TEXTFILE_MAX_LINE) {
            cursor->failed = true;
            return error_set(cursor->error, "the line is longer than %d bytes; shorten it", TEXTFILE_MAX_LINE);
        }
        if (needs_separator)
            line[length++] = ' ';
        line[length++] = *c;
        after_space = false;
    }
    line[length] = '\0';
    cursor->failed = utf8_get_valid_length(line, length) < length;
    return !cursor->failed || error_set(cursor->error, "the line is not valid UTF-8; save the file as UTF-8");
}

bool textfile_parse_lines(const char *source_name, const char *text, size_t length, textfile_line_fn *handler,
                          void *context, struct error *error) {
    struct line_cursor cursor = {.next = text, .end = text + length, .error = error};
    char line[TEXTFILE_MAX_LINE + 1];
    while (read_next_line(&cursor, line))
        cursor.failed = line[0] != '\0' && !handler(context, line, error);
    sodium_memzero(line, sizeof line);
    if (cursor.failed)
        error_prefix(error, "%s:%u", source_name, cursor.line_number);
    return !cursor.failed;
}

static char *on_inih_read_line(char *line, int size, void *cursor) {
    return size > TEXTFILE_MAX_LINE && read_next_line(cursor, line) ? line : NULL;
}

/* Copies `name` to `normalized` in lower case, without a leading or trailing space. */
static void normalize_name(const char *name, char normalized[TEXTFILE_MAX_LINE + 1]) {
    name += *name == ' ';
    size_t length = 0;
    for (; name[length] != '\0'; length++)
        normalized[length] = (char)tolower((unsigned char)name[length]);
    normalized[length - (length > 0 && name[length - 1] == ' ')] = '\0';
}

/* inih callback: normalizes one setting and passes it to the handler of the line_cursor at `opaque`. Returns 0 on
 * failure. */
static int on_inih_setting(void *opaque, const char *section, const char *key, const char *value) {
    struct line_cursor *cursor = opaque;
    char normalized_section[TEXTFILE_MAX_LINE + 1], normalized_key[TEXTFILE_MAX_LINE + 1],
        unquoted_value[TEXTFILE_MAX_LINE + 1];
    normalize_name(section, normalized_section);
    normalize_name(key, normalized_key);
    int length = (int)strlen(value);
    bool quoted = length >= 2 && (value[0] == '"' || value[0] == '\'') && value[length - 1] == value[0];
    snprintf(unquoted_value, sizeof unquoted_value, "%.*s", length - 2 * quoted, value + quoted);
    cursor->failed =
        !cursor->handler(cursor->context, normalized_section, normalized_key, unquoted_value, cursor->error);
    sodium_memzero(unquoted_value, sizeof unquoted_value);
    return !cursor->failed;
}

bool textfile_parse_settings(const char *source_name, const char *text, size_t length, textfile_setting_fn *handler,
                             void *context, struct error *error) {
    struct line_cursor cursor = {
        .next = text, .end = text + length, .error = error, .handler = handler, .context = context};
    int first_error_line = ini_parse_stream(on_inih_read_line, &cursor, on_inih_setting, &cursor);
    sodium_stackzero(4096); /* Wipes inih's line buffer, which may contain secrets. */
    if (first_error_line < 0)
        return error_set(error, "%s: out of memory", source_name);
    if (first_error_line > 0 && !(cursor.failed && (unsigned)first_error_line == cursor.line_number))
        return error_set(error, "%s:%d: expected \"[section]\" or \"key = value\"", source_name, first_error_line);
    if (cursor.failed)
        error_prefix(error, "%s:%u", source_name, cursor.line_number);
    return !cursor.failed;
}

static bool write_all(int fd, const char *text, size_t length) {
    while (length > 0) {
        ssize_t bytes_written = RETRY_ON_EINTR(write(fd, text, length));
        if (bytes_written < 0)
            return false;
        text += bytes_written;
        length -= (size_t)bytes_written;
    }
    return true;
}

/* Calls fsync on the directory that contains `path`. May modify `path`. */
static bool sync_parent_directory(char *path) {
    /* Not dirname: before 1.2.5, musl's <libgen.h> and <string.h> conflict under C23. */
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    while (length > 0 && path[length - 1] != '/')
        length--;
    path[length] = '\0';
    int fd = open(length > 0 ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno == EACCES; /* A directory may be writable without being readable. */
    bool synced = fsync(fd) == 0;
    close(fd);
    return synced;
}

bool textfile_sync_parent(const char *path, struct error *error) {
    char copy[PATH_MAX + 1];
    snprintf(copy, sizeof copy, "%s", path);
    return sync_parent_directory(copy) || error_set(error, "cannot save %s to disk: %s", path, strerror(errno));
}

bool textfile_write(const char *path, const char *text, size_t length, mode_t mode, enum textfile_write_mode write_mode,
                    struct error *error) {
    char temporary_path[PATH_MAX];
    struct stat existing;
    if (lstat(path, &existing) == 0 && !S_ISREG(existing.st_mode))
        return error_set(error, "cannot write %s: it is not a regular file; name another path", path);
    if (snprintf(temporary_path, sizeof temporary_path, "%s.XXXXXX", path) >= (int)sizeof temporary_path)
        return error_set(error, "cannot write %.200s...: the path is too long", path);
    int fd = mkostemp(temporary_path, O_CLOEXEC);
    if (fd < 0)
        return error_set(error, "cannot write %s: %s", path, strerror(errno));
    bool skip_sync = write_mode == TEXTFILE_REPLACE_NO_SYNC;
    bool written = fchmod(fd, mode) == 0 && write_all(fd, text, length) && (skip_sync || fsync(fd) == 0) &&
                   (write_mode == TEXTFILE_CREATE ? link(temporary_path, path) : rename(temporary_path, path)) == 0;
    int saved_errno = errno;
    close(fd);
    if (!written || write_mode == TEXTFILE_CREATE)
        unlink(temporary_path);
    if (!written)
        return error_set(error, "cannot write %s: %s", path,
                         saved_errno == EEXIST ? "it already exists; move it away or name another path"
                                               : strerror(saved_errno));
    return skip_sync || textfile_sync_parent(path, error);
}

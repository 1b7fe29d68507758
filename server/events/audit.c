#include "server/events/audit.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/clock.h"
#include "server/base/directory.h"
#include "server/base/log.h"
#include "server/events/event.h"

enum { AUDIT_FORMAT = 1, AUDIT_FLUSH_INTERVAL_MS = 100, LINE_MAX_BYTES = 512, BUFFER_BYTES = 32768 };

struct audit {
    struct path path; /* "-" for standard output */
    int fd;
    uint64_t unreported_drops; /* dropped events not yet reported by a "dropped" line */
    bool has_partial_line;     /* the last line was only partly written */
    size_t used_bytes;
    char buffer[BUFFER_BYTES];
};

static struct path resolve_audit_path(const char *directory, const char *setting) {
    struct path path = directory_get_state_path(directory, setting);
    if (setting[0] == '/' || strcmp(setting, "-") == 0)
        snprintf(path.text, sizeof path.text, "%s", setting);
    return path;
}

bool audit_check_path(const char *directory, const char *setting, struct error *error) {
    if (setting[0] == '\0' || strcmp(setting, "-") == 0)
        return true;
    struct path path = resolve_audit_path(directory, setting), parent = path;
    struct stat status;
    bool exists = stat(path.text, &status) == 0;
    errno = EISDIR;
    return (!(exists && S_ISDIR(status.st_mode)) &&
            faccessat(AT_FDCWD, exists ? path.text : dirname(parent.text), W_OK, AT_EACCESS) == 0) ||
           error_set(error, "cannot write %s: %s; change events.file", path.text, strerror(errno));
}

static void reopen_if_rotated(struct audit *audit) {
    struct stat path_status, fd_status;
    if (strcmp(audit->path.text, "-") == 0) {
        audit->fd = STDOUT_FILENO;
    } else if (audit->fd < 0 || stat(audit->path.text, &path_status) != 0 || fstat(audit->fd, &fd_status) != 0 ||
               path_status.st_ino != fd_status.st_ino || path_status.st_dev != fd_status.st_dev) {
        if (audit->fd >= 0)
            close(audit->fd);
        audit->fd = open(audit->path.text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0640);
    }
}

/* Writes and empties the buffer. Returns the number of lines that were not written completely. */
static uint64_t flush_buffer(struct audit *audit) {
    if (audit->used_bytes == 0)
        return 0;
    reopen_if_rotated(audit);
    size_t written = 0;
    audit->has_partial_line = audit->has_partial_line && write(audit->fd, "\n", 1) != 1;
    for (ssize_t chunk_bytes = 1;
         audit->fd >= 0 && !audit->has_partial_line && chunk_bytes > 0 && written < audit->used_bytes;) {
        chunk_bytes = TEMP_FAILURE_RETRY(write(audit->fd, audit->buffer + written, audit->used_bytes - written));
        written += (size_t)MAX(chunk_bytes, 0);
    }
    audit->has_partial_line |= written > 0 && audit->buffer[written - 1] != '\n';
    uint64_t lost_count = 0;
    for (size_t i = written; i < audit->used_bytes; i++)
        lost_count += audit->buffer[i] == '\n';
    if (lost_count > 0)
        log_rate_limited("events", "events are being dropped: cannot write %s: %s", audit->path.text, strerror(errno));
    audit->used_bytes = 0;
    return lost_count;
}

/* Appends `object` to the buffer and releases it. Returns false if it cannot be serialized within LINE_MAX_BYTES. */
static bool add_line(struct audit *audit, json_t *object) {
    json_object_set_new(object, "format", json_integer(AUDIT_FORMAT));
    size_t length = json_dumpb(object, audit->buffer + audit->used_bytes, LINE_MAX_BYTES, JSON_COMPACT);
    json_decref(object);
    if (length == 0 || length >= LINE_MAX_BYTES)
        return false;
    audit->buffer[audit->used_bytes + length] = '\n';
    audit->used_bytes += length + 1;
    return true;
}

static uint64_t write_events(void *opaque, struct spool_batch *batch) {
    struct audit *audit = opaque;
    uint64_t lost_count = 0;
    size_t length;
    reopen_if_rotated(audit);
    for (const void *record; (record = spool_batch_next(batch, &length)) != NULL;) {
        struct event event;
        memcpy(&event, record, sizeof event);
        lost_count += !add_line(audit, event_to_json(&event));
        if (audit->used_bytes + LINE_MAX_BYTES > BUFFER_BYTES)
            lost_count += flush_buffer(audit);
    }
    lost_count += flush_buffer(audit);
    audit->unreported_drops += batch->dropped + lost_count;
    if (audit->unreported_drops > 0 &&
        add_line(audit, json_pack("{s:o, s:s, s:I}", "time", event_time_to_json(clock_wall_us()), "event", "dropped",
                                  "count", (json_int_t)audit->unreported_drops)) &&
        flush_buffer(audit) == 0)
        audit->unreported_drops = 0;
    return lost_count;
}

static void free_audit(void *opaque) {
    struct audit *audit = opaque;
    if (audit->fd > STDERR_FILENO)
        close(audit->fd);
    free(audit);
}

struct spool *audit_start(const char *directory, const char *setting) {
    struct audit *audit = calloc(1, sizeof *audit);
    if (audit == NULL)
        return NULL;
    audit->path = resolve_audit_path(directory, setting);
    audit->fd = -1;
    struct spool *spool = spool_start(
        (struct spool_writer){write_events, free_audit, audit, AUDIT_FLUSH_INTERVAL_MS, SPOOL_DEFAULT_CAPACITY});
    if (spool == NULL)
        free(audit);
    return spool;
}

/* The names of the write-ahead log's segment files, and their removal. */
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/store/engine/wal/log_format.h"

#define SEGMENT_PREFIX "store.wal-"

struct path log_get_segment_path(const char *directory, struct segment_id segment) {
    char name[64];
    snprintf(name, sizeof name, SEGMENT_PREFIX "%016" PRIx64 "-%" PRIu64, segment.log_id, segment.number);
    return directory_join_path(directory, name);
}

/* Decodes the file name `name` into *segment. False unless it is a segment's. */
static bool parse_segment_name(const char *name, struct segment_id *segment) {
    if (strncmp(name, SEGMENT_PREFIX, strlen(SEGMENT_PREFIX)) != 0)
        return false;
    char *end;
    segment->log_id = strtoull(name + strlen(SEGMENT_PREFIX), &end, 16);
    if (*end != '-')
        return false;
    segment->number = strtoull(end + 1, &end, 10);
    return *end == '\0';
}

/* Renames the segment at `path`, which belongs to another store.mdb, so that no later start looks at it. */
static void set_aside_segment(const char *path, void (*report)(const char *message)) {
    char new_path[sizeof(struct path) + 16];
    struct error message;
    snprintf(new_path, sizeof new_path, "%s.foreign", path);
    if (rename(path, new_path) != 0)
        return;
    error_format(&message,
                 "%s is a write-ahead log of another " STORE_FILE_NAME " and was not replayed; delete it if you "
                 "restored a backup on purpose",
                 new_path);
    report(message.text);
}

void log_remove_obsolete(const char *directory, struct segment_id current, uint64_t previous_log_id,
                         void (*report)(const char *message)) {
    DIR *entries = opendir(directory);
    if (entries == nullptr)
        return;
    for (const struct dirent *entry; (entry = readdir(entries)) != nullptr;) {
        struct segment_id segment;
        struct stat status;
        if (!parse_segment_name(entry->d_name, &segment) ||
            (segment.log_id == current.log_id && segment.number >= current.number))
            continue;
        struct path path = directory_join_path(directory, entry->d_name);
        if (segment.log_id == current.log_id || segment.log_id == previous_log_id ||
            (stat(path.text, &status) == 0 && status.st_size <= SEGMENT_START_BYTES))
            unlink(path.text);
        else
            set_aside_segment(path.text, report);
    }
    int directory_fd = dirfd(entries);
    /* A segment that reappeared after store.mdb dropped its id would be reported as foreign. */
    if (directory_fd >= 0)
        fsync(directory_fd);
    closedir(entries);
}

/* The high-water mark: the latest commit that this node has observed in the database. It is saved in the state
 * directory, so a database that has lost commits, through a failover or a restore, is detected after a restart too. */
#ifndef THRONG_SERVER_STORE_ENGINE_POSTGRES_WATERMARK_H
#define THRONG_SERVER_STORE_ENGINE_POSTGRES_WATERMARK_H

#include <stdatomic.h>
#include <stdint.h>

#include "server/base/directory.h"

/* A point in the store's history; one row of throng_epochs. */
struct commit_position {
    uint64_t epoch;        /* of the leader that made the commit */
    uint64_t commit_count; /* over all epochs */
    uint64_t last_number;  /* no message has a higher number */
};

/* One thread at a time may use it, except for watermark_is_rollback_reported. */
struct watermark {
    struct commit_position position;
    int fd; /* of the saved position; -1 if the state directory is read-only */
    struct path report_path;
    atomic_bool has_unsaved_report; /* a rollback was detected, and report_path could not be written */
};

/* Loads the position from the state directory of the relay's `directory`. A missing or corrupt file gives position
 * zero. */
void watermark_open(struct watermark *watermark, const char *directory);

/* Closes the file of the saved position. */
void watermark_close(struct watermark *watermark);

/* Records `position`, without waiting for the disk. last_number never decreases. */
void watermark_update(struct watermark *watermark, struct commit_position position);

/* Logs that the database lacks `lost_commit_count` commits, and writes the same text to report_path. */
void watermark_report_rollback(struct watermark *watermark, uint64_t lost_commit_count);

/* Returns true from a report until the operator deletes report_path. Any thread may call it. */
bool watermark_is_rollback_reported(const struct watermark *watermark);

#endif

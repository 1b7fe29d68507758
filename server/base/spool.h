/* A bounded queue of records from any thread to a writer thread that may block on disk I/O. Producers never block: when
 * the spool is full, the record is dropped and counted. */
#ifndef THRONG_SERVER_BASE_SPOOL_H
#define THRONG_SERVER_BASE_SPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SPOOL_DEFAULT_CAPACITY = 8 << 20 };

struct spool;

struct spool_batch {
    const uint8_t *next, *end;
    uint64_t dropped; /* since the previous batch */
};

/* Returns the next record of `batch`, which is unaligned, and sets `*length`. Returns NULL at the end. */
const void *spool_batch_next(struct spool_batch *batch, size_t *length);

/* `write` and `finish` run on the spool's thread. `write` also runs once at startup, and returns the number of records
 * that it dropped. */
struct spool_writer {
    uint64_t (*write)(void *context, struct spool_batch *batch);
    void (*finish)(void *context);
    void *context;
    unsigned flush_interval_ms; /* skipped if the spool fills or a flush is requested */
    size_t capacity;            /* bytes that can be queued while a batch is written; a multiple of 64 KiB */
};

/* Starts the writer thread. Returns NULL if allocation or thread creation fails. */
struct spool *spool_start(struct spool_writer writer);

/* Flushes the remaining records, waits a bounded time for that, and stops the thread. Accepts NULL. */
void spool_stop(struct spool *spool);

/* Copies `record` into the queue, or counts it as dropped if the queue is full. Any thread. */
void spool_add_record(struct spool *spool, const void *record, uint16_t length);

/* Counts a record that the caller has dropped. */
void spool_count_drop(struct spool *spool);

struct spool_counts {
    uint64_t added, processed; /* `processed` catches up with `added` as the writer runs */
    uint64_t dropped;
};

struct spool_counts spool_get_counts(struct spool *spool);

/* Wakes the writer without waiting for the flush interval. */
void spool_request_flush(struct spool *spool);

#endif

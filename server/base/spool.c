#include "server/base/spool.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/bytes.h"
#include "common/clock.h"
#include "server/base/timed_wait.h"

enum { LENGTH_BYTES = 2, FLUSH_THRESHOLD_BYTES = 32 << 10, STOP_TIMEOUT_S = 5 };

struct spool {
    pthread_mutex_t mutex;
    pthread_cond_t wakeup;
    pthread_t thread;
    struct spool_writer writer;
    uint8_t *buffers, *active_buffer; /* double buffer: producers fill one while the other is written */
    size_t used_bytes;
    uint64_t unreported_drops;
    struct spool_counts counts;
    bool is_idle, is_flush_requested, is_stopping;
};

const void *spool_batch_next(struct spool_batch *batch, size_t *length) {
    if (batch->next == batch->end)
        return NULL;
    *length = load_be16(batch->next);
    batch->next += LENGTH_BYTES + *length;
    return batch->next - *length;
}

/* Swaps the buffers and writes the full one. The caller holds the mutex, which is released during the write. */
static void write_batch(struct spool *spool) {
    uint8_t *full_buffer = spool->active_buffer;
    size_t used_bytes = spool->used_bytes;
    uint64_t added = spool->counts.added;
    struct spool_batch batch = {full_buffer, full_buffer + used_bytes, spool->unreported_drops};
    spool->active_buffer = full_buffer == spool->buffers ? full_buffer + spool->writer.capacity : spool->buffers;
    spool->used_bytes = spool->unreported_drops = 0;
    spool->is_flush_requested = false;
    pthread_mutex_unlock(&spool->mutex);
    uint64_t dropped = spool->writer.write(spool->writer.context, &batch);
    madvise(full_buffer, used_bytes,
            MADV_DONTNEED); /* Release the pages, so that a burst does not raise the resident size permanently. */
    pthread_mutex_lock(&spool->mutex);
    spool->counts.processed = added;
    spool->counts.dropped += dropped;
}

static void wait_flush_interval(struct spool *spool) {
    struct timespec deadline = timed_wait_get_deadline(spool->writer.flush_interval_ms);
    while (!spool->is_flush_requested && !spool->is_stopping &&
           pthread_cond_timedwait(&spool->wakeup, &spool->mutex, &deadline) == 0)
        continue;
}

static void *run_writer(void *opaque) {
    struct spool *spool = opaque;
    pthread_mutex_lock(&spool->mutex);
    for (write_batch(spool); !spool->is_stopping || spool->used_bytes > 0 || spool->unreported_drops > 0;) {
        spool->is_idle = spool->used_bytes == 0 && spool->unreported_drops == 0;
        if (spool->is_idle) {
            pthread_cond_wait(&spool->wakeup, &spool->mutex);
        } else {
            write_batch(spool);
            wait_flush_interval(spool);
        }
    }
    pthread_mutex_unlock(&spool->mutex);
    if (spool->writer.finish != nullptr)
        spool->writer.finish(spool->writer.context);
    return NULL;
}

static void free_spool(struct spool *spool) {
    if (spool->buffers != MAP_FAILED)
        munmap(spool->buffers, 2 * spool->writer.capacity);
    pthread_cond_destroy(&spool->wakeup);
    free(spool);
}

struct spool *spool_start(struct spool_writer writer) {
    struct spool *spool = malloc(sizeof *spool);
    if (spool == NULL)
        return NULL;
    uint8_t *buffers = mmap(NULL, 2 * writer.capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *spool = (struct spool){
        .mutex = PTHREAD_MUTEX_INITIALIZER, .writer = writer, .buffers = buffers, .active_buffer = buffers};
    timed_wait_init(&spool->wakeup);
    if (buffers != MAP_FAILED) {
        madvise(buffers, 2 * writer.capacity, MADV_NOHUGEPAGE);
        if (pthread_create(&spool->thread, NULL, run_writer, spool) == 0)
            return spool;
    }
    free_spool(spool);
    return NULL;
}

void spool_stop(struct spool *spool) {
    if (spool == NULL)
        return;
    pthread_mutex_lock(&spool->mutex);
    spool->is_stopping = true;
    pthread_cond_signal(&spool->wakeup);
    pthread_mutex_unlock(&spool->mutex);
    /* A blocked disk or pipe must not keep the process alive. On timeout the spool is leaked to its thread. */
    if (pthread_timedjoin_np(spool->thread, NULL, &(struct timespec){.tv_sec = time(NULL) + STOP_TIMEOUT_S}) == 0)
        free_spool(spool);
}

/* Signals the writer thread if it is idle or `flush_now` is set. The caller holds the mutex, which this unlocks. */
static void wake_writer(struct spool *spool, bool flush_now) {
    if (spool->is_idle || (flush_now && !spool->is_flush_requested))
        pthread_cond_signal(&spool->wakeup);
    spool->is_idle = false;
    spool->is_flush_requested |= flush_now;
    pthread_mutex_unlock(&spool->mutex);
}

void spool_add_record(struct spool *spool, const void *record, uint16_t length) {
    pthread_mutex_lock(&spool->mutex);
    if (spool->used_bytes + LENGTH_BYTES + length <= spool->writer.capacity) {
        store_be16(spool->active_buffer + spool->used_bytes, length);
        memcpy(spool->active_buffer + spool->used_bytes + LENGTH_BYTES, record, length);
        spool->used_bytes += LENGTH_BYTES + (size_t)length;
        spool->counts.added++;
    } else {
        spool->unreported_drops++;
        spool->counts.dropped++;
    }
    wake_writer(spool, spool->used_bytes >= FLUSH_THRESHOLD_BYTES);
}

void spool_count_drop(struct spool *spool) {
    pthread_mutex_lock(&spool->mutex);
    spool->unreported_drops++;
    spool->counts.dropped++;
    wake_writer(spool, false);
}

struct spool_counts spool_get_counts(struct spool *spool) {
    pthread_mutex_lock(&spool->mutex);
    struct spool_counts counts = spool->counts;
    pthread_mutex_unlock(&spool->mutex);
    return counts;
}

void spool_request_flush(struct spool *spool) {
    pthread_mutex_lock(&spool->mutex);
    wake_writer(spool, true);
}

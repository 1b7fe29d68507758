/* Adaptive batching: decides when a busy event loop should sleep before its next read, so that each system call
 * transfers more records. */
#ifndef THRONG_COMMON_BATCHING_H
#define THRONG_COMMON_BATCHING_H

#include <stdbool.h>

#include "common/clock.h"

enum {
    BATCHING_DEFAULT_WAIT_US = 500,
    BATCHING_PERIOD_NS = 10000000,      /* window over which the record rate is measured */
    BATCHING_BUSY_NS_PER_RECORD = 4000, /* busy threshold: 250,000 records per second */
    BATCHING_MIN_RECORDS = 16,          /* per iteration, so a single record never causes a pause */
};

/* Record rate of one event loop. Zero-initialize before use. */
struct batching {
    uint64_t period_start_ns, period_records;
    bool is_busy; /* the rate reached the threshold in the previous period */
};

/* Call after each loop iteration that read records. Returns the nanoseconds left until `iteration_start_ns` +
 * `wait_ns`, or 0 if the loop is not busy or `record_count` is below BATCHING_MIN_RECORDS. */
static inline uint64_t batching_compute_pause_ns(struct batching *batching, uint64_t record_count,
                                                 uint64_t iteration_start_ns, uint64_t now_ns, uint64_t wait_ns) {
    batching->period_records += record_count;
    uint64_t period_ns = now_ns - batching->period_start_ns;
    if (period_ns >= BATCHING_PERIOD_NS)
        *batching = (struct batching){now_ns, 0, batching->period_records >= period_ns / BATCHING_BUSY_NS_PER_RECORD};
    return batching->is_busy && record_count >= BATCHING_MIN_RECORDS && iteration_start_ns + wait_ns > now_ns
               ? iteration_start_ns + wait_ns - now_ns
               : 0;
}

/* Sleeps for `pause_ns`, which must be under one second. Linux adds the thread's timer slack, which is 50 µs unless
 * prctl has lowered it. */
static inline void batching_sleep(uint64_t pause_ns) {
    if (pause_ns > 0)
        nanosleep(&(struct timespec){.tv_nsec = (long)pause_ns}, NULL);
}

#endif

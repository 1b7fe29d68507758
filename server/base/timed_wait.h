/* Timed waits on a condition variable, using the monotonic clock. */
#ifndef THRONG_SERVER_BASE_TIMED_WAIT_H
#define THRONG_SERVER_BASE_TIMED_WAIT_H

#include <pthread.h>

#include "common/clock.h"

/* Initializes `condition` to measure timeouts with CLOCK_MONOTONIC. */
static inline void timed_wait_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* Returns the time `timeout_ms` from now, for pthread_cond_timedwait on a condition from timed_wait_init. */
static inline struct timespec timed_wait_get_deadline(uint64_t timeout_ms) {
    uint64_t deadline_ns = clock_monotonic_ns() + timeout_ms * 1000000;
    return (struct timespec){(time_t)(deadline_ns / 1000000000), (long)(deadline_ns % 1000000000)};
}

#endif

/* The monotonic and wall clocks. Protocol code never reads them; it receives the time as a parameter. */
#ifndef THRONG_COMMON_CLOCK_H
#define THRONG_COMMON_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline uint64_t clock_read_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

/* Returns monotonic time in nanoseconds, for deadlines and measurements. */
static inline uint64_t clock_monotonic_ns(void) {
    return clock_read_ns(CLOCK_MONOTONIC);
}

/* Returns Unix time in microseconds, for credentials and revocations. */
static inline uint64_t clock_wall_us(void) {
    return clock_read_ns(CLOCK_REALTIME) / 1000;
}

#endif

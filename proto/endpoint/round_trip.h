/* RTT estimation and retransmission timeout (RTO) with exponential backoff, based on RFC 6298. */
#ifndef THRONG_PROTO_ENDPOINT_ROUND_TRIP_H
#define THRONG_PROTO_ENDPOINT_ROUND_TRIP_H

#include <stdbool.h>

#include "common/bytes.h"

enum {
    ROUND_TRIP_INITIAL_MS = 1000, /* RTO before the first sample */
    ROUND_TRIP_MIN_MS = 200,
    ROUND_TRIP_MAX_MS = 60000,
    ROUND_TRIP_ATTEMPTS = 8,    /* backoff is capped to allow about this many attempts before the caller's timeout */
    SLOW_LINK_BYTES_PER_MS = 1, /* 8 kbit/s: the slowest link that timeouts allow for */
};

/* RTT estimator. Initialize to {0}, or copy one that has measured part of the same path. */
struct round_trip {
    uint32_t smoothed_ms, variation_ms;
    uint8_t backoff_count;
    bool measured;
};

/* Returns the time to transmit `bytes` on the slowest supported link. */
static inline uint32_t slow_link_get_transfer_ms(size_t bytes) {
    return (uint32_t)(bytes / SLOW_LINK_BYTES_PER_MS);
}

/* Updates the smoothed RTT and its variation with the sample `elapsed_ms`. */
static inline void round_trip_add_sample(struct round_trip *estimator, uint64_t elapsed_ms) {
    uint32_t sample = (uint32_t)MIN(elapsed_ms, (uint64_t)ROUND_TRIP_MAX_MS);
    uint32_t deviation = MAX(sample, estimator->smoothed_ms) - MIN(sample, estimator->smoothed_ms);
    estimator->variation_ms = estimator->measured ? (3 * estimator->variation_ms + deviation) / 4 : sample / 2;
    estimator->smoothed_ms = estimator->measured ? (7 * estimator->smoothed_ms + sample) / 8 : sample;
    estimator->measured = true;
}

/* Records a response that arrived `since_first_ms` after the request's first transmission and `since_last_ms` after its
 * last, and resets the backoff. After a retransmission the sample is ambiguous, so it can only increase an existing
 * estimate. */
static inline void round_trip_record_response(struct round_trip *estimator, uint64_t since_first_ms,
                                              uint64_t since_last_ms) {
    if (!estimator->measured)
        round_trip_add_sample(estimator, since_first_ms);
    else if (since_first_ms == since_last_ms || since_last_ms > estimator->smoothed_ms)
        round_trip_add_sample(estimator, since_last_ms);
    estimator->backoff_count = 0;
}

/* Doubles the RTO. Call it when the timeout expires and the request is retransmitted. */
static inline void round_trip_back_off(struct round_trip *estimator) {
    if (estimator->backoff_count < 16)
        estimator->backoff_count++;
}

/* Returns the RTO in ms without backoff. */
static inline uint32_t round_trip_get_base_timeout(const struct round_trip *estimator) {
    uint32_t base_timeout = estimator->smoothed_ms + MAX(4 * estimator->variation_ms, estimator->smoothed_ms / 2);
    return estimator->measured ? MIN(MAX(base_timeout, (uint32_t)ROUND_TRIP_MIN_MS), (uint32_t)ROUND_TRIP_MAX_MS)
                               : ROUND_TRIP_INITIAL_MS;
}

/* Returns the RTO in ms with backoff, for a caller whose overall timeout is `total_timeout_ms`. */
static inline uint32_t round_trip_get_timeout(const struct round_trip *estimator, uint32_t total_timeout_ms) {
    uint64_t base_timeout = round_trip_get_base_timeout(estimator),
             max_timeout = MIN(total_timeout_ms / ROUND_TRIP_ATTEMPTS, (uint32_t)ROUND_TRIP_MAX_MS);
    return (uint32_t)MAX(base_timeout, MIN(base_timeout << estimator->backoff_count, max_timeout));
}

#endif

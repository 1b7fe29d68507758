/* The timing rules that every module uses for its requests. Times are in milliseconds on the loop's clock. */
#ifndef THRONG_CLIENT_LIB_RELIABILITY_RETRANSMIT_H
#define THRONG_CLIENT_LIB_RELIABILITY_RETRANSMIT_H

#include "client/lib/connection/module.h"

enum { BACKOFF_MIN_MS = 100, BACKOFF_MAX_MS = 4000 };

/* Exponential backoff after a retryable refusal: send nothing before `until_ms`. Clear `delay_ms` after a success. */
struct backoff {
    uint64_t until_ms;
    uint32_t delay_ms;
};

/* Restarts the delay at `now_ms`. It doubles, within [min_ms, max_ms], only if the previous one has elapsed. */
static inline void backoff_extend(struct backoff *backoff, uint64_t now_ms, uint32_t min_ms, uint32_t max_ms) {
    if (now_ms >= backoff->until_ms)
        backoff->delay_ms = MAX(MIN(2 * backoff->delay_ms, max_ms), min_ms);
    backoff->until_ms = now_ms + backoff->delay_ms;
}

/* Returns when a request that last made progress at `since_ms` times out; UINT64_MAX while `client` is paused. */
static inline uint64_t get_deadline_ms(const struct throng *client, uint64_t since_ms) {
    return client_is_paused(client) ? UINT64_MAX : client_skip_pause(client, since_ms) + client_get_timeout_ms(client);
}

/* Returns when to retransmit a request sent at `sent_ms`; UINT64_MAX over TCP, or while `client` is paused. */
static inline uint64_t get_retransmit_ms(const struct throng *client, const struct round_trip *trip, uint64_t sent_ms) {
    return client_is_udp(client) && !client_is_paused(client) ? sent_ms + client_get_retransmit_timeout(client, trip)
                                                              : UINT64_MAX;
}

#endif

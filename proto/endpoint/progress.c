/* Uses pings to measure the RTT and to track which records the relay has read. */
#include "proto/endpoint/internal.h"

void progress_send_ping(struct endpoint *endpoint) {
    struct progress *progress = &endpoint->progress;
    uint64_t now_ms = endpoint->engine->now_ms;
    if (!endpoint_send_simple_control(endpoint, endpoint->primary, WIRE__CONTROL__BODY_PING, now_ms))
        return;
    if (!progress->awaiting_pong)
        progress->awaiting_since_ms = now_ms;
    progress->awaiting_pong = true;
    progress->last_token = now_ms;
    progress->largest_before_ping = MAX(progress->largest_before_ping, progress->largest_since_ping);
    progress->largest_since_ping = 0;
}

void progress_handle_pong(struct endpoint *endpoint, uint64_t token) {
    struct progress *progress = &endpoint->progress;
    if (!progress->awaiting_pong || token > progress->last_token)
        return;
    if (token > progress->echoed_ms && token > progress->idle_reset_ms)
        round_trip_add_sample(&progress->round_trip, endpoint->engine->now_ms - token);
    progress->echoed_ms = MAX(progress->echoed_ms, token);
    if (token == progress->last_token) {
        progress->awaiting_pong = false;
        progress->largest_before_ping = 0;
    }
}

void endpoint_ping(struct endpoint *endpoint) {
    if (endpoint->state == STATE_READY && !endpoint->switching)
        progress_send_ping(endpoint);
}

uint64_t endpoint_get_confirmed_until_ms(const struct endpoint *endpoint) {
    return endpoint->options.udp ? UINT64_MAX : endpoint->progress.echoed_ms;
}

bool endpoint_may_be_in_transit(struct endpoint *endpoint, uint64_t sent_ms) {
    const struct progress *progress = &endpoint->progress;
    if (sent_ms < endpoint_get_confirmed_until_ms(endpoint))
        return false;
    if (!progress->awaiting_pong)
        endpoint_ping(endpoint);
    uint64_t due_ms = MAX(endpoint->last_received_ms, progress->awaiting_since_ms) +
                      endpoint_get_slow_link_ms(endpoint) +
                      MAX(round_trip_get_base_timeout(&progress->round_trip), (uint32_t)ROUND_TRIP_INITIAL_MS);
    return endpoint->engine->now_ms < due_ms;
}

uint32_t endpoint_get_slow_link_ms(const struct endpoint *endpoint) {
    const struct progress *progress = &endpoint->progress;
    return slow_link_get_transfer_ms(progress_get_largest_unconfirmed(progress) + progress->partial_bytes);
}

const struct round_trip *endpoint_get_round_trip(const struct endpoint *endpoint) {
    return &endpoint->progress.round_trip;
}

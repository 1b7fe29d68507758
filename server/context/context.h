/* State that all modules of one worker share: its event loop, clock, config snapshot, buffer pool and statistics. */
#ifndef THRONG_SERVER_CONTEXT_CONTEXT_H
#define THRONG_SERVER_CONTEXT_CONTEXT_H

#include <uv.h>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/prng.h"
#include "server/config/snapshot.h"
#include "server/context/stats.h"
#include "server/memory/block.h"

enum run_state { RUN_SERVING, RUN_NOT_READING, RUN_DRAINING };

/* Only code in worker/ changes the first four fields. */
struct context {
    const struct config_snapshot *config;
    unsigned worker_index;
    enum run_state state;
    uint64_t reconnect_spread_ms; /* while draining: the interval over which clients' reconnects are spread */

    uint64_t iteration_start_ns,
        unrouted_read_ns; /* time of this iteration's first read, and of the oldest unrouted read; or 0 */
    struct buffer_pool pool;
    struct prng jitter;
    struct stats stats;
    uv_loop_t loop;
    uv_async_t wakeup; /* any thread may signal it to make the worker process its queues */
};

static inline const struct settings *context_get_settings(const struct context *context) {
    return &context->config->settings;
}

/* Returns the event loop's cached monotonic time. */
static inline uint64_t context_now_ms(const struct context *context) {
    return uv_now(&context->loop);
}

/* Sets `unrouted_read_ns` and `iteration_start_ns` to the current time if they are 0. Call before each socket read. */
static inline void context_record_read_time(struct context *context) {
    if (context->unrouted_read_ns == 0)
        context->unrouted_read_ns = clock_monotonic_ns();
    if (context->iteration_start_ns == 0)
        context->iteration_start_ns = context->unrouted_read_ns;
}

#endif

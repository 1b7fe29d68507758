/* The receiver's side of credit-based flow control, for a stream or a whole tunnel. A window starts at a guaranteed
 * size and grows with use, from a pool shared by all windows of its kind. */
#ifndef THRONG_PROTO_TUNNEL_WINDOW_H
#define THRONG_PROTO_TUNNEL_WINDOW_H

#include <stdbool.h>

#include "common/bytes.h"

enum { WINDOW_GROWTH = 3 };

struct window_pool {
    uint32_t base;     /* initial and minimum window size */
    uint32_t capacity; /* total growth available to all windows */
    uint32_t
        divisor; /* a window may grow by 1/divisor of what the others leave, so stalled ones cannot exhaust the pool */
    uint32_t allocated;
};

/* The part of a pool allocated to one peer name's windows: at most 3/4 of what other names leave. */
struct window_share {
    struct window_pool *pool;
    uint32_t allocated;
};

/* Invariant: size = credit + bytes received but not yet consumed + consumed. */
struct window {
    uint32_t size;
    uint32_t credit;   /* held by the sender, or in flight to it */
    uint32_t consumed; /* since the last grant */
};

/* Returns a window of the pool's base size, with full credit. */
static inline struct window window_open(const struct window_pool *pool) {
    return (struct window){.size = pool->base, .credit = pool->base};
}

/* Sets the window's size, and updates the allocation of `share` and its pool. */
static inline void window_resize(struct window *window, struct window_share *share, uint32_t size) {
    share->pool->allocated = share->pool->allocated - window->size + size;
    share->allocated = share->allocated - window->size + size;
    window->size = size;
}

/* Returns the window's growth to the pool. */
static inline void window_close(struct window *window, struct window_share *share) {
    window_resize(window, share, share->pool->base);
}

/* Charges `bytes` received. Returns false if the sender exceeded its credit. */
MUST_USE static inline bool window_spend(struct window *window, size_t bytes) {
    if (bytes > window->credit)
        return false;
    window->credit -= (uint32_t)bytes;
    return true;
}

/* Returns whether a quarter of the window has been consumed since the last grant. */
static inline bool window_is_grant_due(const struct window *window) {
    return window->consumed >= window->size / 4;
}

/* Resizes the window and returns the credit to send, which is 0 while it shrinks in favour of others. The window grows
 * to at most `max_growth` above the base size. */
static inline uint32_t window_grant(struct window *window, struct window_share *share, uint64_t max_growth) {
    const struct window_pool *pool = share->pool;
    uint32_t growth = window->size - pool->base;
    uint32_t window_allowance = (pool->capacity - MIN(pool->allocated - growth, pool->capacity)) / pool->divisor;
    uint32_t peer_allowance = (pool->capacity - MIN(pool->allocated - share->allocated, pool->capacity)) / 4 * 3;
    peer_allowance -= MIN(share->allocated - growth, peer_allowance);
    uint32_t max_size = pool->base + (uint32_t)MIN(max_growth, (uint64_t)MIN(window_allowance, peer_allowance));
    uint32_t outstanding = window->size - window->consumed;
    uint32_t size = MAX(outstanding, MIN(max_size, window->size + WINDOW_GROWTH * window->consumed));
    window_resize(window, share, size);
    window->credit += size - outstanding;
    window->consumed = 0;
    return size - outstanding;
}

/* Accepts `bytes` of credit returned by an idle sender. Returns false if that would leave it less than the base
 * size. */
MUST_USE static inline bool window_reclaim_credit(struct window *window, struct window_share *share, uint64_t bytes) {
    const struct window_pool *pool = share->pool;
    if (window->credit < pool->base || bytes > window->credit - pool->base)
        return false;
    window->credit -= (uint32_t)bytes;
    window_resize(window, share, window->size - (uint32_t)bytes - window->consumed);
    window->consumed = 0;
    return true;
}

#endif

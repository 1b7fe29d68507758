/* The process-wide memory budget. Every allocation that grows with clients or traffic is charged to it first.
 * Thread-safe. */
#ifndef THRONG_SERVER_MEMORY_BUDGET_H
#define THRONG_SERVER_MEMORY_BUDGET_H

#include <stdbool.h>
#include <stddef.h>

/* Allocation priority. Each value is the fraction of the budget that usage may reach at that priority, so that new
 * clients and slow receivers leave memory for serving the other clients. */
enum alloc_priority {
    ALLOC_OVER_SHARE = 27,
    ALLOC_NEW_CLIENT = 28,
    ALLOC_BACKLOG = 30,
    ALLOC_PARTIAL_FRAME = 31,
    ALLOC_ESSENTIAL = 32
}; /* in 32nds of the limit */

/* Sets the limit to `bytes`. Existing reservations are unaffected. */
void budget_set_limit(size_t bytes);

/* Returns the limit in bytes. */
size_t budget_get_limit(void);

/* Sets the number of bytes used by a module that limits and counts its own memory (the store). They count as used. */
void budget_set_external_usage(size_t bytes);

/* Returns the bytes in use: a fixed base, all reservations and the external usage. */
size_t budget_get_used(void);

/* Returns the size of the last rejected ALLOC_NEW_CLIENT reservation, or 0 once that size would fit under the
 * ALLOC_OVER_SHARE threshold. This hysteresis is needed because usage fluctuates with every loop iteration. */
size_t budget_get_rejected_bytes(void);

/* Whether current usage is within the threshold of `priority`. */
bool budget_has_headroom(enum alloc_priority priority);

/* Charges `bytes` to the budget. Returns false, charging nothing, if usage would exceed the threshold of `priority`. */
bool budget_reserve(size_t bytes, enum alloc_priority priority);

/* Releases `bytes` that budget_reserve charged. */
void budget_release(size_t bytes);

/* Charges `bytes` plus allocator overhead at `priority` and calls malloc. Returns NULL if either fails. */
void *budget_alloc(size_t bytes, enum alloc_priority priority);

/* Frees `memory`, which may be NULL, and releases its charge. `bytes` must be the size passed to budget_alloc. */
void budget_free(void *memory, size_t bytes);

#endif

/* Queues of envelopes between threads: batched, ordered, and bounded for each pair of threads. */
#ifndef THRONG_SERVER_ROUTING_QUEUE_WORKER_QUEUE_H
#define THRONG_SERVER_ROUTING_QUEUE_WORKER_QUEUE_H

#include "server/routing/queue/envelope.h"
#include "server/routing/router.h"

/* Enqueues an envelope with a body of `length` bytes for thread `worker` (worker_count is the cluster thread), charged
 * to the name in `address`. The caller fills in the body, and `sender` and `receiver`, which start as TABLE_NONE.
 * Returns NULL if the backlog is over its limit or allocation fails. */
struct envelope *worker_queue_try_enqueue(struct router *router, unsigned worker, unsigned kind,
                                          struct full_address address, size_t length);

/* Like worker_queue_try_enqueue, for a record addressed to `to` and charged to `sender_name`. The fair-share limit
 * rejects only senders that cannot be paused; the hard limit rejects all. `sender` is the sending session, and is
 * ignored on the cluster thread. */
struct envelope *worker_queue_try_enqueue_record(struct router *router, unsigned worker, unsigned kind,
                                                 struct full_address to, size_t length, uint64_t sender_name,
                                                 uint32_t sender);

/* Enqueues an envelope for thread `worker` and ignores the backlog limit. Returns NULL only if allocation fails. */
struct envelope *worker_queue_enqueue_required(struct router *router, unsigned worker, unsigned kind,
                                               struct full_address address, size_t length);

/* Enqueues an envelope for `session` on the worker that owns it, and ignores the backlog limit. Returns NULL only if
 * allocation fails. */
struct envelope *worker_queue_enqueue_for_session(struct router *router, uint32_t session, enum envelope_kind kind,
                                                  struct full_address address, size_t length);

/* Requests that the worker owning the replaced session `replaced_index` notify its client and end it. */
void worker_queue_evict_session(struct router *router, uint32_t replaced_index);

/* Moves every outbox to its target thread's inbox and wakes that thread. Runs at the latest when the loop iteration
 * ends. */
void worker_queue_flush(struct router *router);

/* Returns whether the queue to any thread is backlogged. The worker is woken when that may have changed. */
bool worker_queue_is_backlogged(const struct router *router);

/* Returns whether reading from `link` must pause, because memory is low or its name is over its fair share of a
 * backlogged queue. Call only while worker_queue_is_backlogged. */
bool worker_queue_should_pause(struct router *router, const struct link *link);

/* Refunds the fair-share charges of consumed blocks, or with `release_all` every charge. Call periodically. */
void worker_queue_trim_shares(struct router *router, bool release_all);

/* Detaches and returns all blocks in this thread's inbox. Pass each to worker_queue_return_block or
 * worker_queue_release_block. */
struct block *worker_queue_dequeue_all(struct router *router);

/* Returns `block`, which contains rejected messages, to its source thread. */
void worker_queue_return_block(struct router *router, struct block *block);

/* Frees a consumed `block`, and wakes its source thread if that brings the backlog below a pause threshold. */
void worker_queue_release_block(struct router *router, struct block *block);

/* Scoped registry locks for routing, which flush the outboxes before unlocking. When a new session claims an address,
 * everything that the old session sent is therefore already in its receivers' inboxes, and cannot be reordered. */
#define ROUTING_READ(lock, router)                                                                                     \
    REGISTRY_READ(lock, sessions_get_registry((router)->sessions));                                                    \
    WORKER_QUEUE_FLUSH_AT_SCOPE_EXIT(router)
#define ROUTING_WRITE(lock, router)                                                                                    \
    REGISTRY_WRITE(lock, sessions_get_registry((router)->sessions));                                                   \
    WORKER_QUEUE_FLUSH_AT_SCOPE_EXIT(router)

#define WORKER_QUEUE_FLUSH_AT_SCOPE_EXIT(from)                                                                         \
    __attribute__((cleanup(worker_queue_flush_at_scope_exit), unused)) struct router *flush_guard = (from)

/* The cleanup handler of WORKER_QUEUE_FLUSH_AT_SCOPE_EXIT. */
static inline void worker_queue_flush_at_scope_exit(struct router **router) {
    worker_queue_flush(*router);
}

#endif

#include "server/routing/queue/worker_queue.h"

#include "server/session/emit.h"

enum {
    QUEUE_ACCOUNTING_BYTES = 1 << 20, /* backlog from which blocks are charged to quota owners */
    QUEUE_PAUSE_BYTES = 4 << 20,
    QUEUE_LOW_MEMORY_PAUSE_BYTES =
        128
        << 10, /* replaces QUEUE_PAUSE_BYTES once backlogs have filled the budget, whose reserve this queue may use */
    QUEUE_REJECT_BYTES = 8 << 20,
    QUEUE_SHARE_LIMIT_BYTES =
        12 << 20, /* every TCP connection is paused here; the remainder is for input already read */
    QUEUE_MAX_BYTES = 16 << 20,
};

static inline struct envelope *add_envelope(struct router *router, unsigned worker, unsigned kind,
                                            struct full_address address, size_t length) {
    router->unflushed_mask |= UINT64_C(1) << worker;
    struct envelope *envelope = (struct envelope *)(void *)block_queue_reserve(
        &router->outboxes[worker], &router->context->pool, envelope_get_size(length), ALLOC_ESSENTIAL);
    if (envelope != NULL)
        *envelope = (struct envelope){.group = address.group,
                                      .name = address.name,
                                      .port = address.port,
                                      .receiver = TABLE_NONE,
                                      .sender = TABLE_NONE,
                                      .length = (uint16_t)length,
                                      .kind = (uint8_t)kind};
    return envelope;
}

static size_t get_in_flight_bytes(const struct router *router, unsigned worker) {
    return atomic_load_explicit(&router->in_flight_bytes[worker], memory_order_relaxed);
}

/* Returns an upper bound on the bytes of the queue to `worker` that are still in use, including the outbox. */
static size_t get_charged_bytes_bound(const struct router *router, unsigned worker) {
    return get_in_flight_bytes(router, worker) + router->outboxes[worker].bytes + BLOCK_LARGE_BYTES;
}

static bool is_over_share(struct router *router, unsigned worker, struct quota_owner owner, size_t soft_limit) {
    fifo_share_trim(&router->outbox_shares[worker], &router->context->pool, get_charged_bytes_bound(router, worker));
    return !fair_share_may_charge(
        &router->outbox_shares[worker].shares, owner, 0,
        (struct resource_usage){get_in_flight_bytes(router, worker), soft_limit, QUEUE_SHARE_LIMIT_BYTES});
}

/* Adds an envelope unless the queue has reached QUEUE_MAX_BYTES. The limit counts whole blocks, so a block is charged
 * to the `owner` of its first envelope. */
static struct envelope *add_charged_envelope(struct router *router, unsigned worker, unsigned kind,
                                             struct full_address address, size_t length, struct quota_owner owner) {
    if (get_in_flight_bytes(router, worker) >= QUEUE_MAX_BYTES)
        return NULL;
    const struct block *old_tail = router->outboxes[worker].tail;
    struct envelope *envelope = add_envelope(router, worker, kind, address, length);
    if (router->outboxes[worker].tail != old_tail)
        fifo_share_charge(&router->outbox_shares[worker], &router->context->pool, owner,
                          router->outboxes[worker].tail->capacity);
    return envelope;
}

struct envelope *worker_queue_try_enqueue(struct router *router, unsigned worker, unsigned kind,
                                          struct full_address address, size_t length) {
    if (get_in_flight_bytes(router, worker) < QUEUE_ACCOUNTING_BYTES)
        return add_envelope(router, worker, kind, address, length);
    struct quota_owner owner = {address.group, address.name};
    if (is_over_share(router, worker, owner, QUEUE_REJECT_BYTES))
        return NULL;
    return add_charged_envelope(router, worker, kind, address, length, owner);
}

/* Returns whether backpressure reaches `sender`: it is a local session on a lossless link. */
static bool can_be_paused(const struct router *router, uint32_t sender) {
    struct session_ref from;
    return router->remote == NULL && session_find(router->sessions, sender, &from) && !session_may_lose_records(&from);
}

struct envelope *worker_queue_try_enqueue_record(struct router *router, unsigned worker, unsigned kind,
                                                 struct full_address to, size_t length, uint64_t sender_name,
                                                 uint32_t sender) {
    size_t in_flight_bytes = get_in_flight_bytes(router, worker);
    if (in_flight_bytes < QUEUE_ACCOUNTING_BYTES)
        return add_envelope(router, worker, kind, to, length);
    struct quota_owner owner = {to.group, sender_name};
    if (in_flight_bytes >= QUEUE_REJECT_BYTES && !can_be_paused(router, sender) &&
        is_over_share(router, worker, owner, QUEUE_REJECT_BYTES))
        return NULL;
    return add_charged_envelope(router, worker, kind, to, length, owner);
}

struct envelope *worker_queue_enqueue_required(struct router *router, unsigned worker, unsigned kind,
                                               struct full_address address, size_t length) {
    return add_envelope(router, worker, kind, address, length);
}

struct envelope *worker_queue_enqueue_for_session(struct router *router, uint32_t session, enum envelope_kind kind,
                                                  struct full_address address, size_t length) {
    struct envelope *envelope =
        add_envelope(router, session_get_worker(router->sessions, session), kind, address, length);
    if (envelope != NULL)
        envelope->receiver = session;
    return envelope;
}

/* If the envelope cannot be allocated, the owning worker's sweep finds the replaced session. */
void worker_queue_evict_session(struct router *router, uint32_t replaced_index) {
    if (session_get_worker(router->sessions, replaced_index) == router->context->worker_index)
        session_mark_due(router->sessions, replaced_index);
    else
        worker_queue_enqueue_for_session(router, replaced_index, ENVELOPE_EVICT, (struct full_address){0}, 0);
}

static void append_to_inbox(struct router *to, struct block *first, struct block *last) {
    pthread_mutex_lock(&to->inbox.lock);
    *to->inbox.blocks_tail = first;
    to->inbox.blocks_tail = &last->next;
    pthread_mutex_unlock(&to->inbox.lock);
    uv_async_send(&to->context->wakeup);
}

void worker_queue_flush(struct router *router) {
    for (; router->unflushed_mask != 0; router->unflushed_mask &= router->unflushed_mask - 1) {
        int worker = __builtin_ctzll(router->unflushed_mask);
        struct block_queue *outbox = &router->outboxes[worker];
        for (struct block *block = outbox->head; block != NULL; block = block->next) {
            block->source_worker = (uint8_t)router->context->worker_index;
            block->target_worker = (uint8_t)worker;
            block->read_ns = router->context->unrouted_read_ns;
            router->in_flight_bytes[worker] += block->capacity;
        }
        if (outbox->head != NULL)
            append_to_inbox(router->shared->routers[worker], outbox->head, outbox->tail);
        *outbox = (struct block_queue){0};
    }
}

bool worker_queue_is_backlogged(const struct router *router) {
    for (unsigned i = 0; i < router->shared->worker_count + router->shared->has_cluster; i++)
        if (router->in_flight_bytes[i] >= QUEUE_LOW_MEMORY_PAUSE_BYTES &&
            (router->in_flight_bytes[i] >= QUEUE_PAUSE_BYTES || !budget_has_headroom(ALLOC_BACKLOG)))
            return true;
    return false;
}

bool worker_queue_should_pause(struct router *router, const struct link *link) {
    if (!budget_has_headroom(ALLOC_BACKLOG))
        return true;
    for (unsigned i = 0; link->confirmed && i < router->shared->worker_count + router->shared->has_cluster; i++)
        if (get_in_flight_bytes(router, i) >= QUEUE_PAUSE_BYTES &&
            is_over_share(router, i, link_get_quota_owner(router->sessions->transport, link), QUEUE_PAUSE_BYTES))
            return true;
    return false;
}

void worker_queue_trim_shares(struct router *router, bool release_all) {
    for (unsigned i = 0; i < router->shared->worker_count + router->shared->has_cluster; i++)
        fifo_share_trim(&router->outbox_shares[i], &router->context->pool,
                        release_all ? 0 : get_in_flight_bytes(router, i));
}

struct block *worker_queue_dequeue_all(struct router *router) {
    pthread_mutex_lock(&router->inbox.lock);
    struct block *blocks = router->inbox.blocks;
    router->inbox.blocks = NULL;
    router->inbox.blocks_tail = &router->inbox.blocks;
    pthread_mutex_unlock(&router->inbox.lock);
    return blocks;
}

void worker_queue_return_block(struct router *router, struct block *block) {
    block->is_returned = true;
    block->next = NULL;
    append_to_inbox(router->shared->routers[block->source_worker], block, block);
}

void worker_queue_release_block(struct router *router, struct block *block) {
    struct router *source = router->shared->routers[block->source_worker];
    size_t old_bytes = atomic_fetch_sub(&source->in_flight_bytes[block->target_worker], block->capacity);
    size_t threshold = old_bytes >= QUEUE_PAUSE_BYTES ? QUEUE_PAUSE_BYTES : QUEUE_LOW_MEMORY_PAUSE_BYTES;
    if (old_bytes >= threshold && old_bytes - block->capacity < threshold)
        uv_async_send(&source->context->wakeup);
    buffer_pool_release(&router->context->pool, block);
}

#include "server/transport/backlog.h"

#include "server/transport/transport.h"

enum { MIN_HEADROOM_BYTES = 2 << 20 }; /* with a small budget: for light users and one loop iteration */

/* Process-wide, like the memory budget. Acquire no other lock while holding this one. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct fair_share backlog_bytes, closing_links;

struct quota_owner link_get_quota_owner(const struct transport *transport, const struct link *link) {
    return (struct quota_owner){registry_get_policy(transport->registry, link->identity.policy)->group,
                                registry_get_name(transport->registry, link->identity.name)->hash};
}

static void refund_share(struct fair_share *shares, struct quota_owner owner, size_t amount) {
    pthread_mutex_lock(&lock);
    fair_share_refund(shares, owner, amount);
    pthread_mutex_unlock(&lock);
}

void backlog_charge(const struct transport *transport, const struct link *link, size_t bytes) {
    pthread_mutex_lock(&lock);
    fair_share_charge(&backlog_bytes, link_get_quota_owner(transport, link), bytes);
    pthread_mutex_unlock(&lock);
}

void backlog_refund(const struct transport *transport, const struct link *link, size_t bytes) {
    refund_share(&backlog_bytes, link_get_quota_owner(transport, link), bytes);
}

/* Returns `numerator` 32nds of `max_memory`. The values of enum alloc_priority are in the same unit. */
static uint64_t get_budget_fraction(uint64_t max_memory, unsigned numerator) {
    return max_memory / ALLOC_ESSENTIAL * numerator;
}

/* Returns the bytes that backlogs may use even when sessions have filled the rest of the budget. */
static uint64_t get_reserved_bytes(uint64_t max_memory) {
    return get_budget_fraction(max_memory, ALLOC_BACKLOG - ALLOC_NEW_CLIENT);
}

/* Returns the backlogs' usage and limits. They may fill the budget up to the level at which new clients are refused.
 * Requires `lock`. */
static struct resource_usage get_backlog_usage(uint64_t max_memory) {
    uint64_t used = budget_get_used(),
             available = get_budget_fraction(max_memory, ALLOC_NEW_CLIENT) + backlog_bytes.total;
    uint64_t limit = MAX(available - MIN(available, used), get_reserved_bytes(max_memory));
    return (struct resource_usage){backlog_bytes.total,
                                   limit - MAX(limit / 8, MIN(limit / 4, (uint64_t)MIN_HEADROOM_BYTES)), limit};
}

bool backlog_is_over_share(const struct transport *transport, const struct link *link) {
    uint64_t max_memory = context_get_settings(transport->context)->max_memory;
    if (budget_get_used() <= max_memory / 4 * 3) /* fast path: the soft limit is not reached below this */
        return false;
    struct quota_owner owner = link_get_quota_owner(transport, link);
    pthread_mutex_lock(&lock);
    bool allowed = fair_share_may_charge(&backlog_bytes, owner, 0, get_backlog_usage(max_memory));
    pthread_mutex_unlock(&lock);
    return !allowed;
}

/* Hysteresis: once a new client has been refused or a link aborted, eviction continues down to a lower threshold. */
bool backlog_should_evict(const struct transport *transport, const struct link *link) {
    uint64_t max_memory = context_get_settings(transport->context)->max_memory, freed_bytes = transport->aborted_bytes;
    uint64_t rejected_bytes = budget_get_rejected_bytes();
    if (budget_get_used() + rejected_bytes <=
        get_budget_fraction(max_memory, rejected_bytes + freed_bytes > 0 ? ALLOC_OVER_SHARE : ALLOC_NEW_CLIENT) +
            freed_bytes)
        return false;
    struct quota_owner owner = link_get_quota_owner(transport, link);
    pthread_mutex_lock(&lock);
    bool should_evict = backlog_bytes.total > get_reserved_bytes(max_memory) + freed_bytes &&
                        fair_share_is_heavy_user(&backlog_bytes, owner);
    pthread_mutex_unlock(&lock);
    return should_evict;
}

bool backlog_is_full(uint64_t max_memory) {
    pthread_mutex_lock(&lock);
    struct resource_usage usage = get_backlog_usage(max_memory);
    pthread_mutex_unlock(&lock);
    return usage.used >= usage.soft_limit - usage.soft_limit / 16;
}

static bool is_large_block(const struct block *block) {
    return block != NULL && block->capacity == BLOCK_LARGE_BYTES;
}

/* Charges or refunds the difference, so that `connection` is charged for `blocks` large blocks. */
static void set_charge(struct transport *transport, struct tcp_connection *connection, size_t blocks) {
    size_t old_blocks = connection->charged_blocks;
    connection->charged_blocks = (uint16_t)blocks;
    if (blocks > old_blocks)
        backlog_charge(transport, &connection->link, (blocks - old_blocks) * BLOCK_LARGE_BYTES);
    else if (blocks < old_blocks)
        backlog_refund(transport, &connection->link, (old_blocks - blocks) * BLOCK_LARGE_BYTES);
}

void backlog_update_charge(struct transport *transport, struct tcp_connection *connection) {
    if (connection->state == CONNECTION_OPEN ? !connection->link.confirmed : !connection->retains_identity)
        return;
    size_t queued = is_large_block(connection->queue.tail) ? connection->queue.bytes / BLOCK_LARGE_BYTES + 1 : 0;
    set_charge(transport, connection, queued + is_large_block(connection->partial_frame));
}

/* A failed allocation ends the link, so the name itself must be a heavy user, not only its group. */
enum alloc_priority backlog_get_frame_priority(const struct transport *transport,
                                               const struct tcp_connection *connection) {
    const struct link *link = &connection->link;
    if (!link->confirmed)
        return ALLOC_OVER_SHARE;
    if (!backlog_is_over_share(transport, link))
        return ALLOC_PARTIAL_FRAME;
    pthread_mutex_lock(&lock);
    bool is_heavy = fair_share_is_heavy_user(&backlog_bytes, link_get_quota_owner(transport, link));
    pthread_mutex_unlock(&lock);
    return is_heavy ? ALLOC_OVER_SHARE : ALLOC_PARTIAL_FRAME;
}

void backlog_begin_closing(struct transport *transport, struct tcp_connection *connection) {
    struct link *link = &connection->link;
    if (link->confirmed && !connection->is_aborted && tcp_connection_has_unsent(link)) {
        struct quota_owner owner = link_get_quota_owner(transport, link);
        uint32_t max_closing = registry_get_policy(transport->registry, link->identity.policy)->max_sessions;
        pthread_mutex_lock(&lock);
        bool counted = connection->end_reason != WIRE__REASON__TIMEOUT &&
                       fair_share_get_charged(&closing_links, owner) < max_closing &&
                       fair_share_charge(&closing_links, owner, 1);
        pthread_mutex_unlock(&lock);
        connection->retains_identity = counted;
        connection->is_aborted = !counted;
    }
    if (connection->retains_identity)
        registry_retain_identity(transport->registry, link->identity);
    else
        set_charge(transport, connection, 0);
}

void backlog_end_closing(struct transport *transport, struct tcp_connection *connection) {
    if (!connection->retains_identity)
        return;
    set_charge(transport, connection, 0);
    refund_share(&closing_links, link_get_quota_owner(transport, &connection->link), 1);
    registry_release_identity(transport->registry, connection->link.identity);
    connection->retains_identity = false;
}

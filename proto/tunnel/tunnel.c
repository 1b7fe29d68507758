/* The tunnel table, and resource accounting per peer name. */
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/tunnel/internal.h"

static struct peer_usage *get_or_create_usage(struct tunnel_mux *mux, uint64_t name, bool initiator) {
    LIST_FOR_EACH (node, &mux->peer_usages) {
        struct peer_usage *usage = CONTAINER_OF(node, struct peer_usage, link);
        if (usage->name == name && usage->initiator == initiator)
            return usage;
    }
    struct peer_usage *usage = malloc(sizeof *usage);
    if (usage == NULL)
        return NULL;
    *usage = (struct peer_usage){.name = name,
                                 .initiator = initiator,
                                 .tunnel_credit.pool = &mux->tunnel_pool,
                                 .stream_credit.pool = &mux->stream_pool};
    list_init(&usage->link);
    list_init(&usage->tunnels);
    list_append(&mux->peer_usages, &usage->link);
    return usage;
}

struct peer_usage *peer_usage_find_victim(struct tunnel_mux *mux, uint64_t requester, enum peer_resource resource) {
    struct peer_usage *largest = NULL;
    size_t requester_count = 0;
    LIST_FOR_EACH (node, &mux->peer_usages) {
        struct peer_usage *usage = CONTAINER_OF(node, struct peer_usage, link);
        if (usage->initiator)
            continue;
        if (usage->name == requester)
            requester_count = usage->counts[resource];
        if (largest == NULL || usage->counts[resource] > largest->counts[resource])
            largest = usage;
    }
    return largest != NULL && largest->counts[resource] > requester_count + 1 ? largest : NULL;
}

/* Fails the newest tunnel of the peer name that has the most, to free a slot for `requester`. The limit is exceeded by
 * one until tunnel_mux_flush frees it. Returns false if no peer qualifies. */
static bool evict_tunnel(struct tunnel_mux *mux, uint64_t requester) {
    struct peer_usage *usage = peer_usage_find_victim(mux, requester, PEER_TUNNELS);
    if (usage == NULL)
        return false;
    struct list *node = usage->tunnels.previous;
    while (CONTAINER_OF(node, struct tunnel, sibling)->failed)
        node = node->previous;
    tunnel_fail(CONTAINER_OF(node, struct tunnel, sibling), STREAM_BROKEN, ABORT_FULL,
                "lost a tunnel to another name: the tunnel limit was reached, and it had the most");
    return true;
}

struct tunnel *tunnel_new(struct tunnel_mux *mux, struct address peer, uint32_t id, bool initiator) {
    if (mux->tunnel_count >= mux->max_tunnels && (initiator || !evict_tunnel(mux, peer.name)))
        return NULL;
    struct tunnel *tunnel = malloc(sizeof *tunnel);
    struct peer_usage *usage = tunnel != NULL ? get_or_create_usage(mux, peer.name, initiator) : NULL;
    if (usage == NULL) {
        free(tunnel);
        return NULL;
    }
    *tunnel = (struct tunnel){.mux = mux,
                              .usage = usage,
                              .peer = peer,
                              .id = id,
                              .initiator = initiator,
                              .last_received_ms = UINT64_MAX, /* set by the next tick: a caller's clock may be stale */
                              .last_active_ms = mux->now_ms,
                              .credit = TUNNEL_INITIAL_CREDIT,
                              .window = window_open(&mux->tunnel_pool)};
    struct list *lists[] = {&tunnel->mux_node, &tunnel->sibling,         &tunnel->work_node,
                            &tunnel->streams,  &tunnel->blocked_streams, &tunnel->pending};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    list_append(&mux->tunnels, &tunnel->mux_node);
    hash_table_insert(&mux->tunnels_by_id, &tunnel->by_id, id, 0);
    list_append(&usage->tunnels, &tunnel->sibling);
    usage->counts[PEER_TUNNELS]++;
    mux->tunnel_count++;
    return tunnel;
}

void tunnel_free(struct tunnel *tunnel) {
    struct peer_usage *usage = tunnel->usage;
    window_close(&tunnel->window, &usage->tunnel_credit);
    list_remove(&tunnel->mux_node);
    hash_table_remove(&tunnel->mux->tunnels_by_id, &tunnel->by_id);
    list_remove(&tunnel->sibling);
    list_remove(&tunnel->work_node);
    tunnel->mux->tunnel_count--;
    usage->counts[PEER_TUNNELS] -= !tunnel->failed;
    if (list_is_empty(&usage->tunnels)) {
        list_remove(&usage->link);
        free(usage);
    }
    sodium_memzero(tunnel, sizeof *tunnel);
    free(tunnel);
}

struct tunnel *tunnel_find(struct tunnel_mux *mux, struct address peer, uint32_t id, bool initiator) {
    HASH_TABLE_FOR_EACH (node, &mux->tunnels_by_id, id, 0) {
        struct tunnel *tunnel = CONTAINER_OF(node, struct tunnel, by_id);
        if (tunnel->id == id && tunnel->initiator == initiator && is_same_address(tunnel->peer, peer))
            return tunnel;
    }
    return NULL;
}

struct tunnel *tunnel_get_or_create(struct tunnel_mux *mux, const char *name, uint32_t port, struct error *error) {
    LIST_FOR_EACH (node, &mux->tunnels) {
        struct tunnel *tunnel = CONTAINER_OF(node, struct tunnel, mux_node);
        if (tunnel->initiator && !tunnel->failed && tunnel->last_stream_id < UINT32_MAX && tunnel->peer.port == port &&
            strcmp(tunnel->name, name) == 0)
            return tunnel;
    }
    struct address peer = {name_hash(mux->profile->credential.group, name), port};
    struct tunnel *tunnel = tunnel_new(mux, peer, 1 + randombytes_uniform(UINT32_MAX), true);
    if (tunnel == NULL) {
        error_format(error, "cannot open another tunnel: %zu are open; close some, or raise the relay's limits.queue",
                     mux->tunnel_count);
        return NULL;
    }
    snprintf(tunnel->name, sizeof tunnel->name, "%s", name);
    return tunnel;
}

void tunnel_schedule(struct tunnel *tunnel) {
    list_append(&tunnel->mux->ready, &tunnel->work_node);
}

bool tunnel_fail(struct tunnel *tunnel, enum stream_close_reason close_reason, enum abort_reason abort_reason,
                 const char *format, ...) {
    if (tunnel->failed)
        return false;
    char text[ERROR_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (tunnel->initiator)
        error_format(&tunnel->error, "%s:%u %s", tunnel->name, tunnel->peer.port, text);
    else
        error_format(&tunnel->error, "%s %s", tunnel->name, text);
    tunnel->failed = true;
    tunnel->usage->counts[PEER_TUNNELS]--;
    tunnel->close_reason = close_reason;
    tunnel->abort_reason = abort_reason;
    list_remove(&tunnel->work_node);
    list_append(&tunnel->mux->failed, &tunnel->work_node);
    return false;
}

bool tunnel_fail_protocol(struct tunnel *tunnel) {
    return tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN,
                       "violated the tunnel protocol; check that both ends are throng");
}

bool tunnel_fail_out_of_memory(struct tunnel *tunnel) {
    return tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN, "was disconnected: this end is out of memory");
}

#include "server/admin/node_sync.h"

#include "server/base/log.h"

enum {
    STARTUP_POLL_MS = 10,
    DISCOVERY_MS = 250,      /* within which every running node responds to the first hello */
    FLUSH_TIMEOUT_MS = 5000, /* after which the rest of a large credential database is sent in the background */
    SLOW_STARTUP_MS = 10000, /* beyond backplane.timeout, after which the log says what the node waits for */
};

uint64_t node_sync_flush(struct node_sync *sync) {
    renewal_sync_refresh(sync->store_renewals);
    revocation_sync_flush(&sync->store_revocations);
    return credential_sync_flush(&sync->credentials);
}

bool node_sync_is_flushed(const struct node_sync *sync, uint64_t flush) {
    return credential_sync_is_flushed(&sync->credentials, flush) && renewal_sync_is_settled(sync->store_renewals) &&
           !sync->store_revocations.is_flushing;
}

/* Returns what the node still needs from its peers, or NULL. It listens for backplane.timeout, unless it has merged a
 * peer that admits clients: that one has waited for the same nodes already. */
static const char *find_peer_blocker(struct node_sync *sync) {
    const struct node *node = sync->node;
    bool has_admitting_peer, has_renewals = peer_renewals_are_merged(&sync->peer_renewals, &has_admitting_peer);
    struct cluster_progress progress = cluster_get_progress(node->cluster);
    if (!progress.has_reached_nats)
        return "NATS";
    if (!progress.has_revocations)
        return "the other nodes' revocations";
    if (!has_renewals)
        return "the other nodes' renewals";
    uint64_t listen_ms = has_admitting_peer ? DISCOVERY_MS : node->config->settings.backplane_timeout_ms;
    return progress.connected_ms < listen_ms ? "other nodes" : NULL;
}

/* Returns what the node still needs before it admits clients, or NULL. */
static const char *find_blocker(struct node_sync *sync, uint64_t now_ms) {
    const struct node *node = sync->node;
    const char *blocker = node->cluster != NULL ? find_peer_blocker(sync) : NULL;
    if (blocker != NULL) {
        sync->startup_flush = 0;
        return blocker;
    }
    if (sync->startup_flush == 0) { /* Earlier requests may have failed only because the store's node was unknown. */
        sync->startup_flush = node_sync_flush(sync);
        sync->flush_deadline_ms = now_ms + FLUSH_TIMEOUT_MS;
    }
    if (!renewal_sync_has_merged(sync->store_renewals) ||
        (sync->store_revocations.is_started && !sync->store_revocations.has_merged) ||
        (!node_sync_is_flushed(sync, sync->startup_flush) && now_ms < sync->flush_deadline_ms))
        return "the store";
    return node->cluster != NULL && !node_updates_are_idle(node) ? "the other nodes' revocations" : NULL;
}

static void check_startup(uv_timer_t *timer) {
    struct node_sync *sync = timer->data;
    struct node *node = sync->node;
    const char *blocker = find_blocker(sync, uv_now(timer->loop));
    sync->is_ready = blocker == NULL;
    if (sync->is_ready)
        uv_timer_stop(timer);
    if (node->cluster == NULL)
        return;
    node->startup_blocker = blocker;
    if (sync->is_ready) {
        relay_begin_admitting(node->relay);
        log_message(LOG_LEVEL_INFO, "synchronised; admitting clients");
    } else if (!sync->has_logged_delay && uv_now(timer->loop) >= sync->slow_startup_ms) {
        sync->has_logged_delay = true;
        log_message(LOG_LEVEL_WARNING, "clients get busy until this node has synchronised; it is waiting for %s",
                    blocker);
    }
}

bool node_sync_start(struct node_sync *sync, uv_loop_t *loop, struct node *node, struct error *error) {
    sync->node = node;
    sync->slow_startup_ms = uv_now(loop) + node->config->settings.backplane_timeout_ms + SLOW_STARTUP_MS;
    node->startup_blocker = node->cluster != NULL ? "NATS" : NULL;
    uv_timer_init(loop, &sync->startup_timer);
    sync->startup_timer.data = sync;
    uv_timer_start(&sync->startup_timer, check_startup, 0, node->cluster != NULL ? STARTUP_POLL_MS : 1);
    credential_sync_start(&sync->credentials, loop, node);
    revocation_sync_start(&sync->store_revocations, loop, node);
    return (renewal_sync_start(loop, node, &sync->store_renewals) &&
            peer_renewals_start(&sync->peer_renewals, loop, node)) ||
           error_set(error, "out of memory or descriptors");
}

void node_sync_stop(struct node_sync *sync) {
    if (sync->node == NULL)
        return;
    uv_close((uv_handle_t *)&sync->startup_timer, NULL);
    credential_sync_stop(&sync->credentials);
    revocation_sync_stop(&sync->store_revocations);
    renewal_sync_stop(sync->store_renewals);
    peer_renewals_stop(&sync->peer_renewals);
}

void node_sync_destroy(struct node_sync *sync) {
    renewal_sync_free(sync->store_renewals);
    peer_renewals_destroy(&sync->peer_renewals);
}

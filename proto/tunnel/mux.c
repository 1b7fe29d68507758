/* The tunnel multiplexer: link state, timers, and the flush that runs all pending work. */
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/array.h"
#include "proto/tunnel/internal.h"

enum {
    TICK_MS = 250,
    SWEEP_INTERVAL_MS = 5000,     /* credit unused for this long is returned */
    RECONNECT_TIMEOUT_MS = 10000, /* after a connection attempt has failed */
    LINK_TIMEOUT_MS = 60000,
    MIN_IDLE_TIMEOUT_MS = 20000,
    MAX_QUEUEING_MS = 300000,
    STREAM_POOL_BYTES = 32 * 1024 * 1024,
    STREAM_POOL_DIVISOR = 8,
    TUNNEL_POOL_DIVISOR = 2,
    MAX_COUNTED_QUEUE = 64 * 1024 * 1024, /* a larger relay queue adds no more credit */
    INITIAL_MAX_TUNNELS = 512,
};

struct tunnel_mux *tunnel_mux_new(const struct kernel *kernel, const struct profile *profile,
                                  const struct tunnel_mux_handlers *handlers, void *user) {
    struct tunnel_mux *mux = calloc(1, sizeof *mux);
    if (mux == NULL)
        return NULL;
    mux->kernel = kernel;
    mux->profile = profile;
    mux->handlers = handlers;
    mux->user = user;
    mux->message_id = randombytes_random();
    mux->max_tunnels = INITIAL_MAX_TUNNELS;
    mux->max_streams = TUNNEL_MUX_MAX_STREAMS;
    mux->tunnel_pool = (struct window_pool){.base = TUNNEL_INITIAL_CREDIT, .divisor = TUNNEL_POOL_DIVISOR};
    mux->stream_pool = (struct window_pool){
        .base = STREAM_INITIAL_CREDIT, .capacity = STREAM_POOL_BYTES, .divisor = STREAM_POOL_DIVISOR};
    struct list *lists[] = {&mux->peer_usages,       &mux->tunnels,  &mux->ready,  &mux->failed,
                            &mux->scheduled_streams, &mux->draining, &mux->output, &mux->free_packets};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    return mux;
}

static void release_tunnel(struct tunnel *tunnel) {
    while (!list_is_empty(&tunnel->streams))
        stream_free(CONTAINER_OF(list_pop_front(&tunnel->streams), struct stream, sibling));
    packets_release(tunnel->mux, &tunnel->pending);
    tunnel_free(tunnel);
}

static void discard_output(struct tunnel_mux *mux) {
    packets_release(mux, &mux->output);
    mux->output_count = 0;
}

void tunnel_mux_free(struct tunnel_mux *mux) {
    if (mux == NULL)
        return;
    while (!list_is_empty(&mux->tunnels))
        release_tunnel(CONTAINER_OF(list_pop_front(&mux->tunnels), struct tunnel, mux_node));
    discard_output(mux);
    while (!list_is_empty(&mux->free_packets))
        free(CONTAINER_OF(list_pop_front(&mux->free_packets), struct packet, link));
    hash_table_clear(&mux->tunnels_by_id);
    hash_table_clear(&mux->streams_by_id);
    free(mux->allowed);
    free(mux);
}

bool tunnel_mux_allow_peer(struct tunnel_mux *mux, const char *name) {
    if (mux->allowed_count == TUNNEL_MUX_MAX_ALLOWED ||
        !ARRAY_RESERVE(mux->allowed, mux->allowed_capacity, mux->allowed_count + 1))
        return false;
    struct allowed_peer *entry = &mux->allowed[mux->allowed_count++];
    entry->hash = name_hash(mux->profile->credential.group, name);
    snprintf(entry->name, sizeof entry->name, "%s", name);
    return true;
}

void tunnel_mux_set_max_streams(struct tunnel_mux *mux, size_t max_streams) {
    mux->max_streams = MIN(max_streams, (size_t)TUNNEL_MUX_MAX_STREAMS);
}

void tunnel_mux_set_time(struct tunnel_mux *mux, uint64_t now_ms) {
    mux->now_ms = now_ms;
}

uint32_t tunnel_mux_get_message_id(const struct tunnel_mux *mux) {
    return mux->message_id;
}

/* Notifies the peer and the application that `tunnel` has failed, and frees it. */
static void tear_down_tunnel(struct tunnel *tunnel) {
    struct tunnel_mux *mux = tunnel->mux;
    if (tunnel->abort_reason != ABORT_NONE && tunnel->state != TUNNEL_NEW)
        packets_queue_unsealed(mux, tunnel->peer,
                               (struct frame_header){PACKET_ABORT, (uint8_t)tunnel->abort_reason, 0, tunnel->id,
                                                     tunnel_get_direction_bit(tunnel)},
                               NULL);
    if (!tunnel->initiator && tunnel->state != TUNNEL_ESTABLISHED && !mux->closed)
        mux->handlers->on_rejected(mux->user, tunnel->peer, tunnel->error.text);
    while (!list_is_empty(&tunnel->streams))
        stream_on_tunnel_failed(CONTAINER_OF(list_pop_front(&tunnel->streams), struct stream, sibling));
    release_tunnel(tunnel);
}

/* Budgets 3/8 of the relay's queue for the tunnels' initial credit and 1/2 for window growth. The rest is for
 * handshakes, heartbeats and the application's own messages. */
void tunnel_mux_on_link_up(struct tunnel_mux *mux, uint32_t port, const struct suite *suite,
                           const struct limits *limits) {
    uint32_t queue = MIN(limits->max_queue, (uint32_t)MAX_COUNTED_QUEUE);
    mux->is_link_up = true;
    mux->port = port;
    mux->suite = suite->id == SUITE_CHACHA20POLY1305 ? suite : suite_get_default();
    mux->limits = *limits;
    mux->max_tunnels = MAX(1, queue / 8 * 3 / TUNNEL_INITIAL_CREDIT);
    mux->tunnel_pool.capacity = queue / 2;
}

void tunnel_mux_on_link_down(struct tunnel_mux *mux, const char *reason) {
    receive_batch(mux);
    mux->is_link_up = false;
    discard_output(mux);
    LIST_FOR_EACH (node, &mux->tunnels) {
        struct tunnel *tunnel = CONTAINER_OF(node, struct tunnel, mux_node);
        if (tunnel->state == TUNNEL_NEW)
            tunnel->connect_failed = true;
        else
            tunnel_fail(tunnel, STREAM_BROKEN, ABORT_NONE, "was disconnected because the link to the relay ended: %s",
                        reason);
    }
}

void tunnel_mux_close(struct tunnel_mux *mux, const char *reason) {
    if (mux->closed)
        return;
    mux->closed = true;
    error_format(&mux->close_error, "%s", reason);
}

void tunnel_mux_handle_notice(struct tunnel_mux *mux, struct address to, unsigned notice) {
    receive_batch(mux);
    LIST_FOR_EACH (node, &mux->tunnels) {
        struct tunnel *tunnel = CONTAINER_OF(node, struct tunnel, mux_node);
        if (tunnel->state == TUNNEL_NEW || !is_same_address(tunnel->peer, to))
            continue;
        if (notice == NOTICE_OFFLINE && tunnel->state == TUNNEL_ESTABLISHED)
            tunnel_fail(tunnel, STREAM_OFFLINE, ABORT_NONE, "has gone offline");
        else if (notice == NOTICE_OFFLINE)
            tunnel_fail(tunnel, STREAM_OFFLINE, ABORT_NONE,
                        "is offline, or not in this group; check the name and port, and that it is being exposed");
        else if (notice == NOTICE_NOT_ALLOWED)
            tunnel_fail(tunnel, STREAM_REFUSED, ABORT_NONE, "is refused by the relay: %s", notice_get_text(notice));
        else
            tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN, "was disconnected by the relay: %s",
                        notice_get_text(notice));
    }
}

/* Returns the worst-case queueing delay: on the slowest link, a packet may wait behind every tunnel's initial
 * credit. */
static uint64_t get_max_queueing_ms(const struct tunnel_mux *mux) {
    return MIN(slow_link_get_transfer_ms(mux->tunnel_count * TUNNEL_INITIAL_CREDIT), (uint32_t)MAX_QUEUEING_MS);
}

static void check_deadlines(struct tunnel *tunnel) {
    const struct tunnel_mux *mux = tunnel->mux;
    if (tunnel->last_received_ms == UINT64_MAX)
        tunnel->last_received_ms = mux->now_ms;
    uint64_t idle_ms = mux->now_ms - tunnel->last_received_ms;
    if (!list_is_empty(&tunnel->streams))
        tunnel->last_active_ms = mux->now_ms;
    if (tunnel->state == TUNNEL_NEW && idle_ms >= (tunnel->connect_failed ? RECONNECT_TIMEOUT_MS : LINK_TIMEOUT_MS))
        tunnel_fail(tunnel, STREAM_BROKEN, ABORT_NONE, "cannot be reached: this client has no link to the relay");
    else if (tunnel->state == TUNNEL_HANDSHAKING && idle_ms >= MIN_IDLE_TIMEOUT_MS + get_max_queueing_ms(mux))
        tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN,
                    "did not answer; check that it is running, and that its --send-to list includes %s",
                    mux->profile->credential.name);
    else if (tunnel->state == TUNNEL_ESTABLISHED &&
             idle_ms >= MAX(MIN_IDLE_TIMEOUT_MS, KEEPALIVE_PERIODS * (uint64_t)mux->limits.keepalive_ms) +
                            get_max_queueing_ms(mux))
        tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN,
                    "timed out: no data or heartbeat was received; check its network");
    else if (tunnel->initiator && mux->now_ms - tunnel->last_active_ms >= TUNNEL_IDLE_MS)
        tunnel_fail(tunnel, STREAM_BROKEN, ABORT_CLOSED, "has no streams, so its idle tunnel was closed");
}

/* Returns the surplus credit of idle streams, and marks `tunnel` to do the same if it is idle. */
static void sweep_idle_credit(struct tunnel *tunnel) {
    tunnel->should_return_credit = !tunnel->recently_used;
    tunnel->recently_used = false;
    LIST_FOR_EACH (node, &tunnel->streams) {
        stream_return_idle_credit(CONTAINER_OF(node, struct stream, sibling));
    }
}

static void run_timers(struct tunnel_mux *mux) {
    bool sweeping = mux->now_ms >= mux->next_sweep_ms;
    mux->next_tick_ms = mux->now_ms + TICK_MS;
    if (sweeping)
        mux->next_sweep_ms = mux->now_ms + SWEEP_INTERVAL_MS;
    LIST_FOR_EACH (node, &mux->tunnels) {
        struct tunnel *tunnel = CONTAINER_OF(node, struct tunnel, mux_node);
        check_deadlines(tunnel);
        if (sweeping)
            sweep_idle_credit(tunnel);
        tunnel_schedule(tunnel);
    }
    streams_expire_draining(mux);
}

/* Processes scheduled streams, failed tunnels and output until no work remains or `transmit` blocks. */
static void run_pending_work(struct tunnel_mux *mux) {
    do {
        while (!list_is_empty(&mux->scheduled_streams) || !list_is_empty(&mux->failed)) {
            if (!list_is_empty(&mux->scheduled_streams))
                stream_process_pending(
                    CONTAINER_OF(list_pop_front(&mux->scheduled_streams), struct stream, scheduled_node));
            else
                tear_down_tunnel(CONTAINER_OF(list_pop_front(&mux->failed), struct tunnel, work_node));
        }
    } while (send_batch(mux));
}

void tunnel_mux_flush(struct tunnel_mux *mux) {
    receive_batch(mux);
    if (mux->now_ms >= mux->next_tick_ms)
        run_timers(mux);
    run_pending_work(mux);
    if (!mux->closed)
        return;
    /* Fail the tunnels only now, so that the final frames of just-finished streams are sent first. */
    LIST_FOR_EACH (node, &mux->tunnels) {
        tunnel_fail(CONTAINER_OF(node, struct tunnel, mux_node), STREAM_BROKEN, ABORT_CLOSED, "was disconnected: %s",
                    mux->close_error.text);
    }
    run_pending_work(mux);
}

uint64_t tunnel_mux_get_deadline(const struct tunnel_mux *mux) {
    return mux->tunnel_count > 0 ? mux->next_tick_ms : UINT64_MAX;
}

/* The send path. Stream frames are queued in their tunnel as plaintext until its credit and key limits allow sending.
 * They are then sealed in batches into the output queue, which is refilled only once it is empty. */
#include "proto/tunnel/internal.h"

enum {
    MIN_HEARTBEAT_MS = 750,
    MAX_HEARTBEAT_MS = 5000,
    QUEUE_MS = 1000, /* plus QUEUE_ROUND_TRIPS: target delay for a tunnel's in-flight data */
    QUEUE_ROUND_TRIPS = 4,
};

struct batch {
    const struct suite *suite;
    size_t count;
    struct suite_job jobs[TUNNEL_MUX_BATCH_SIZE];
};

/* Returns the credit to grant, limited to what the path carries in a few RTTs. More would cause bufferbloat that delays
 * all of this client's packets, by up to an hour on a modem. */
static uint32_t grant_credit(struct tunnel *tunnel) {
    uint64_t now_ms = tunnel->mux->now_ms, elapsed_ms = MAX(now_ms - tunnel->last_grant_ms, (uint64_t)1);
    uint64_t max_growth = tunnel->window.consumed * (QUEUE_MS + QUEUE_ROUND_TRIPS * tunnel->round_trip_ms) / elapsed_ms;
    tunnel->last_grant_ms = now_ms;
    return window_grant(&tunnel->window, &tunnel->usage->tunnel_credit, max_growth);
}

/* Returns the heartbeat interval. It grows with the RTT, so that heartbeats do not saturate a slow link. */
static uint64_t get_heartbeat_interval_ms(const struct tunnel *tunnel) {
    return MIN(MAX(4 * tunnel->round_trip_ms, (uint64_t)MIN_HEARTBEAT_MS), (uint64_t)MAX_HEARTBEAT_MS);
}

/* Sends at most one record: a credit grant, a return of surplus credit, or a heartbeat (a grant of 0). */
static void send_flow_control(struct tunnel *tunnel) {
    struct tunnel_mux *mux = tunnel->mux;
    if (!keys_may_seal(tunnel, FRAME_HEADER_BYTES))
        return;
    if (window_is_grant_due(&tunnel->window)) {
        packets_queue_control(tunnel, TUNNEL_CREDIT, grant_credit(tunnel), NULL, 0);
    } else if (tunnel->should_return_credit && tunnel->credit > TUNNEL_INITIAL_CREDIT) {
        packets_queue_control(tunnel, TUNNEL_RETURN, tunnel->credit - TUNNEL_INITIAL_CREDIT, NULL, 0);
        tunnel->credit = TUNNEL_INITIAL_CREDIT;
    } else if (mux->now_ms - tunnel->last_sent_ms >= get_heartbeat_interval_ms(tunnel)) {
        packets_queue_control(tunnel, TUNNEL_CREDIT, 0, NULL, 0);
    }
}

/* Moves pending packets into `batch` while the credit, the key and the batch allow. */
static void collect_pending(struct tunnel *tunnel, struct batch *batch) {
    while (!list_is_empty(&tunnel->pending) && !tunnel->failed) {
        struct packet *packet = CONTAINER_OF(tunnel->pending.next, struct packet, link);
        if (packet->length + PACKET_OVERHEAD > tunnel->credit || !keys_may_seal(tunnel, packet->length))
            return;
        if (batch->count == TUNNEL_MUX_BATCH_SIZE || (batch->count > 0 && batch->suite != tunnel->suite)) {
            tunnel_schedule(tunnel);
            return;
        }
        list_pop_front(&tunnel->pending);
        tunnel->pending_bytes -= packet->length;
        tunnel->credit -= packet->length + PACKET_OVERHEAD;
        tunnel->recently_used = true;
        tunnel->should_return_credit = false;
        batch->suite = tunnel->suite;
        batch->jobs[batch->count++] = packets_queue_record(tunnel, PACKET_STREAMS, packet);
    }
}

/* Starts the handshake of a new `tunnel`, or runs one round of sending for an established one. */
static void service_tunnel(struct tunnel *tunnel, struct batch *batch) {
    if (tunnel->state == TUNNEL_NEW)
        keys_start_handshake(tunnel);
    if (tunnel->state != TUNNEL_ESTABLISHED)
        return;
    streams_notify_writable(tunnel);
    send_flow_control(tunnel);
    size_t initial_pending_bytes = tunnel->pending_bytes;
    collect_pending(tunnel, batch);
    keys_rekey_if_due(tunnel);
    if (tunnel->pending_bytes < initial_pending_bytes && !list_is_empty(&tunnel->blocked_streams))
        tunnel_schedule(tunnel);
}

static bool transmit_output(struct tunnel_mux *mux) {
    for (; mux->output_count > 0; mux->output_count--) {
        const struct packet *packet = CONTAINER_OF(mux->output.next, struct packet, link);
        if (!mux->handlers->transmit(mux->user, packet->to, packet->bytes, packet->length))
            return false;
        packets_release_first(mux, &mux->output);
    }
    return true;
}

bool send_batch(struct tunnel_mux *mux) {
    if (!mux->is_link_up || !transmit_output(mux) || list_is_empty(&mux->ready))
        return false;
    struct batch batch;
    batch.count = 0;
    /* Round robin: each ready tunnel is serviced at most once, and is requeued if it has more to send. */
    const struct list *last = mux->ready.previous, *node = NULL;
    for (size_t remaining = mux->tunnel_count; remaining > 0 && node != last && batch.count < TUNNEL_MUX_BATCH_SIZE;
         remaining--) {
        if (list_is_empty(&mux->ready))
            break;
        node = list_pop_front(&mux->ready);
        service_tunnel(CONTAINER_OF(node, struct tunnel, work_node), &batch);
    }
    if (batch.count > 0)
        suite_seal(mux->kernel, batch.suite, batch.jobs, batch.count);
    return true;
}

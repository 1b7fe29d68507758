#include "server/cluster/sync/barrier.h"

void barrier_handle_frame(struct cluster_barrier *barrier, struct peer *from, const struct cluster_frame *frame) {
    if (frame->flags & BARRIER_ACK) {
        barrier->awaited_peers &= ~peer_get_bit(barrier->peers, from);
    } else {
        publications_on_barrier(barrier->publications, from);
        peer_enqueue_required(barrier->peers, from,
                              &(struct cluster_frame){.kind = CLUSTER_FRAME_BARRIER, .flags = BARRIER_ACK});
    }
}

void barrier_on_peer_disconnected(struct cluster_barrier *barrier, const struct peer *peer) {
    barrier->awaited_peers &= ~peer_get_bit(barrier->peers, peer);
}

static void start_barrier(struct cluster_barrier *barrier) {
    barrier->subscription_sequence =
        barrier->publications->local_bloom
            ->last_sequence; /* read first, so that the updates include this subscription */
    bool has_updates = publications_send_bloom_updates(barrier->publications);
    has_updates |= barrier->has_ticked && presence_sync_send_changes(barrier->presence_sync);
    barrier->has_ticked = false;
    barrier->awaited_peers = has_updates ? barrier->peers->connected_mask : 0;
    peers_multicast(barrier->peers, barrier->awaited_peers, &(struct cluster_frame){.kind = CLUSTER_FRAME_BARRIER});
}

/* Publishes the presence changes and confirms the subscriptions that the barrier covered. */
static void complete_barrier(struct cluster_barrier *barrier) {
    presence_sync_publish_changes(barrier->presence_sync);
    if (barrier->publications->local_bloom->confirmed_sequence != barrier->subscription_sequence) {
        barrier->publications->local_bloom->confirmed_sequence = barrier->subscription_sequence;
        remote_wake_workers(barrier->peers->router);
    }
}

void barrier_advance(struct cluster_barrier *barrier, bool is_tick) {
    barrier->has_ticked |= is_tick;
    if (is_tick)
        presence_sync_collect_changes(barrier->presence_sync);
    if (barrier->awaited_peers != 0)
        return;
    complete_barrier(barrier);
    start_barrier(barrier);
    if (barrier->awaited_peers == 0)
        complete_barrier(barrier);
}

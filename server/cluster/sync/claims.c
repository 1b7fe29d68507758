#include "server/cluster/sync/claims.h"

enum { TIME_OFFSET = 0, COUNT_OFFSET = 8, CLAIM_BYTES = 12 };

static void send_claim(struct peers *peers, struct peer *peer, const struct remote_claim *claim) {
    const struct cluster_frame frame = {
        claim->first, claim->is_new ? CLUSTER_FRAME_CLAIM : CLUSTER_FRAME_EXISTING_CLAIM, 0, CLAIM_BYTES, NULL};
    uint8_t *body = peer_enqueue_required(peers, peer, &frame);
    if (body != NULL) {
        store_be64(body + TIME_OFFSET, claim->time_us);
        store_be32(body + COUNT_OFFSET, claim->count);
    }
}

void claims_send(struct peers *peers, const struct remote_claim *claim) {
    PEERS_FOR_EACH (peer, peers)
        if (claim->is_new || peer->peering_id > claim->after_peering_id)
            send_claim(peers, peer, claim);
}

/* A newer local claim is sent back to the peer, which then evicts its own session. */
void claims_handle_frame(struct lookup *lookup, struct peer *from, const struct cluster_frame *frame) {
    struct peers *peers = lookup->peers;
    if (frame->length < CLAIM_BYTES)
        return;
    if (frame->kind == CLUSTER_FRAME_CLAIM)
        lookup_invalidate_name(lookup, frame->address.name);
    struct remote_claim newer_claims[REMOTE_CLAIM_MAX_PORTS];
    const struct remote_claim peer_claim = {.first = frame->address,
                                            .count = load_be32(frame->body + COUNT_OFFSET),
                                            .time_us = load_be64(frame->body + TIME_OFFSET)};
    size_t count = remote_handle_claim(peers->router, &peer_claim, memcmp(&peers->self, &from->id, sizeof from->id) > 0,
                                       newer_claims);
    for (size_t i = 0; i < count; i++)
        send_claim(peers, from, &newer_claims[i]);
}

#include "server/cluster/sync/revocation_gossip.h"

enum { NAMES_OFFSET = 8, WINDOW_BYTES = 1 << 20 };

enum { FULL_SYNC_TIMEOUT_MS = 3000 }; /* time without progress after which the whole list is resent */

void revocation_gossip_init(struct revocation_gossip *gossip, struct peers *peers) {
    gossip->peers = peers;
    pthread_mutex_init(&gossip->lock, NULL);
}

void revocation_gossip_destroy(struct revocation_gossip *gossip) {
    revocation_batch_clear(&gossip->received);
    pthread_mutex_destroy(&gossip->lock);
}

void revocation_gossip_on_peer_connected(struct revocation_gossip *gossip, const struct peer *peer) {
    gossip->peer_states[peer_get_slot(gossip->peers, peer)] = (struct revocation_peer_state){.is_new = true};
    gossip->matches_peers = false;
}

static void send_revocation(struct peers *peers, struct peer *peer, struct revocation revocation) {
    size_t group_length = strlen(revocation.group), name_length = strlen(revocation.name);
    const struct cluster_frame frame = {.kind = CLUSTER_FRAME_REVOCATION,
                                        .flags = (uint8_t)group_length,
                                        .length = (uint16_t)(NAMES_OFFSET + group_length + name_length)};
    uint8_t *body = peer_enqueue_required(peers, peer, &frame);
    if (body != NULL) {
        store_be64(body, revocation.until_us);
        memcpy(mempcpy(body + NAMES_OFFSET, revocation.group, group_length), revocation.name, name_length);
    }
}

/* Returns whether this node has the lowest id among the nodes with `digest`. Only that node sends its list to a new
 * peer. */
static bool is_lowest_id_with_digest(struct peers *peers, uint64_t digest) {
    PEERS_FOR_EACH (peer, peers)
        if (peer->revocation_digest == digest && memcmp(&peer->id, &peers->self, sizeof peer->id) < 0)
            return false;
    return true;
}

/* Enqueues revocations for `peer` up to a window, which leaves capacity for the client messages on the same stream. */
static void send_within_window(struct peers *peers, struct peer *peer, struct revocation_peer_state *state) {
    const struct revocations *list = peers->context->config->revocations;
    size_t window = MIN(context_get_settings(peers->context)->max_queue / 2, (uint64_t)WINDOW_BYTES);
    while (peer->send_buffer.bytes < window && !peer->has_overflowed) {
        if (state->next_local_index < revocations_get_history_length(list)) {
            if (!revocations_is_remote_entry(list, state->next_local_index))
                send_revocation(peers, peer, revocations_get_history_entry(list, state->next_local_index));
            state->next_local_index++;
        } else if (state->full_sync_remaining > 0) {
            send_revocation(peers, peer, revocations_get_history_entry(list, --state->full_sync_remaining));
        } else {
            return;
        }
    }
}

static bool do_all_digests_match(struct revocation_gossip *gossip) {
    PEERS_FOR_EACH (peer, gossip->peers)
        if (peer->revocation_digest != gossip->digest)
            return false;
    return true;
}

void revocation_gossip_send_updates(struct revocation_gossip *gossip) {
    struct peers *peers = gossip->peers;
    const struct revocations *list = peers->context->config->revocations;
    uint64_t digest = revocations_get_digest(list), now_ms = context_now_ms(peers->context);
    size_t length = revocations_get_history_length(list);
    bool is_rewritten = revocations_get_generation(list) != gossip->lineage;
    PEERS_FOR_EACH (peer, peers) {
        struct revocation_peer_state *state = &gossip->peer_states[peer_get_slot(peers, peer)];
        bool digest_matches = peer->revocation_digest == digest;
        if (digest_matches || state->is_new || is_rewritten) {
            bool needs_full_sync = !digest_matches && (is_rewritten || is_lowest_id_with_digest(peers, digest));
            *state = (struct revocation_peer_state){false, length, needs_full_sync ? length : 0,
                                                    peer->revocation_digest, now_ms};
        }
        if (state->full_sync_remaining > 0 || digest != gossip->digest || peer->revocation_digest != state->peer_digest)
            state->last_progress_ms = now_ms;
        if (now_ms >= state->last_progress_ms + FULL_SYNC_TIMEOUT_MS) {
            state->full_sync_remaining = length;
            state->last_progress_ms = now_ms;
        }
        state->peer_digest = peer->revocation_digest;
        send_within_window(peers, peer, state);
    }
    gossip->lineage = revocations_get_generation(list);
    gossip->digest = digest;
    gossip->matches_peers = do_all_digests_match(gossip);
}

/* A revocation that cannot be queued is dropped. The peer resends it, because the digests still differ. */
void revocation_gossip_handle_frame(struct revocation_gossip *gossip, const struct cluster_frame *frame) {
    if (frame->length < NAMES_OFFSET + frame->flags)
        return;
    struct context *context = gossip->peers->context;
    struct revocation revocation = {.until_us = load_be64(frame->body)};
    const uint8_t *group = frame->body + NAMES_OFFSET;
    if (revocation.until_us > INT64_MAX || !name_from_wire(group, frame->flags, revocation.group) ||
        !name_from_wire(group + frame->flags, frame->length - (size_t)NAMES_OFFSET - frame->flags, revocation.name))
        return;
    uint64_t name = name_hash(revocation.group, revocation.name);
    if (config_is_revoked(context->config, revocation.group, name, revocation.until_us))
        return;
    pthread_mutex_lock(&gossip->lock);
    revocation_batch_add(&gossip->received, &revocation, name);
    pthread_mutex_unlock(&gossip->lock);
}

struct revocation_batch revocation_gossip_dequeue_received(struct revocation_gossip *gossip) {
    pthread_mutex_lock(&gossip->lock);
    struct revocation_batch received = gossip->received;
    gossip->received = (struct revocation_batch){0};
    pthread_mutex_unlock(&gossip->lock);
    return received;
}

#include "server/cluster/cluster.h"

#include <sodium.h>

#include "server/base/directory.h"
#include "server/cluster/control_channel.h"
#include "server/cluster/remote_store.h"
#include "server/cluster/sync/barrier.h"
#include "server/cluster/sync/claims.h"
#include "server/cluster/sync/revocation_gossip.h"
#include "server/cluster/sync/ticket_exchange.h"

enum { DRAIN_POLL_MS = 2 };

struct cluster {
    struct remote_handlers handlers;
    struct peers peers;
    struct lookup lookup;
    struct remote_store store;
    struct revocation_gossip revocation_gossip;
    struct control_channel channels[CLUSTER_CHANNEL_COUNT];
    struct publications publications;
    struct presence_sync presence_sync;
    struct cluster_barrier barrier;
    struct ticket_exchange tickets;
    _Atomic uint64_t connected_since_ms; /* monotonic time since which NATS has been responding; 0 while it is not */
};

static struct cluster *get_cluster(struct peers *peers) {
    return CONTAINER_OF(peers, struct cluster, peers);
}

/* Forwards a peer's rejection to the local sender. NOTICE_OFFLINE also invalidates the cached location. */
static void handle_notice(struct cluster *cluster, const struct cluster_frame *frame) {
    if (frame->length < MESSAGE_PREFIX_BYTES || frame->flags == NOTICE_NONE)
        return;
    if (frame->flags == NOTICE_OFFLINE)
        lookup_invalidate_name(&cluster->lookup, frame->address.name);
    const struct remote_message message = {frame->address, frame->body, frame->length, FRAME_MESSAGE, 0};
    remote_reject_message(cluster->peers.router, &message, frame->flags < NOTICE_END ? frame->flags : NOTICE_BUSY);
}

static void dispatch_frame(struct cluster *cluster, struct peer *from, const struct cluster_frame *frame) {
    if (frame->kind == CLUSTER_FRAME_NOTICE)
        handle_notice(cluster, frame);
    else if (frame->kind == CLUSTER_FRAME_CLAIM || frame->kind == CLUSTER_FRAME_EXISTING_CLAIM)
        claims_handle_frame(&cluster->lookup, from, frame);
    else if (frame->kind == CLUSTER_FRAME_LOOKUP)
        lookup_handle_query(&cluster->lookup, from, frame);
    else if (frame->kind == CLUSTER_FRAME_LOOKUP_RESPONSE)
        lookup_handle_response(&cluster->lookup, from, frame);
    else if (frame->kind == CLUSTER_FRAME_STORE_REQUEST)
        remote_store_handle_request(&cluster->store, from, frame);
    else if (frame->kind == CLUSTER_FRAME_STORE_RESPONSE)
        remote_store_handle_response(&cluster->store, from, frame);
    else if (frame->kind == CLUSTER_FRAME_CONTROL)
        control_channel_handle_frame(&cluster->channels[CLUSTER_CHANNEL_COMMANDS], from, frame);
    else if (frame->kind == CLUSTER_FRAME_RENEWALS)
        control_channel_handle_frame(&cluster->channels[CLUSTER_CHANNEL_RENEWALS], from, frame);
    else if (frame->kind == CLUSTER_FRAME_PUBLICATION)
        publications_handle_frame(&cluster->publications, frame);
    else if (frame->kind == CLUSTER_FRAME_BLOOM_UPDATE)
        publications_handle_bloom_update(&cluster->publications, from, frame);
    else if (frame->kind == CLUSTER_FRAME_PRESENCE)
        presence_sync_handle_frame(&cluster->presence_sync, from, frame);
    else if (frame->kind == CLUSTER_FRAME_BARRIER)
        barrier_handle_frame(&cluster->barrier, from, frame);
    else if (frame->kind == CLUSTER_FRAME_REVOCATION)
        revocation_gossip_handle_frame(&cluster->revocation_gossip, frame);
    else if (frame->kind == CLUSTER_FRAME_TICKET_KEYS)
        ticket_exchange_handle_frame(&cluster->peers, frame);
}

/* Dispatches the frames from `cursor` to `end` in order. Consecutive messages are delivered as one batch. */
static void on_frames(struct peers *peers, struct peer *from, const uint8_t *cursor, const uint8_t *end) {
    struct remote_message messages[REMOTE_MAX_BATCH_MESSAGES];
    size_t count = 0;
    for (struct cluster_frame frame; cluster_frame_read(&cursor, end, &frame);) {
        bool is_message = cluster_frame_is_message(&frame);
        if (is_message && cluster_frame_has_valid_length(&frame)) {
            messages[count++] = cluster_frame_to_message(&frame);
            peers->context->stats.backplane_received +=
                frame.kind == CLUSTER_FRAME_MESSAGE || frame.kind == CLUSTER_FRAME_NAMED_MESSAGE;
        }
        if (count == REMOTE_MAX_BATCH_MESSAGES || (count > 0 && !is_message)) {
            remote_deliver_messages(peers->router, from->peering_id, messages, count);
            count = 0;
        }
        if (!is_message)
            dispatch_frame(get_cluster(peers), from, &frame);
    }
    if (count > 0)
        remote_deliver_messages(peers->router, from->peering_id, messages, count);
}

static void on_peer_connected(struct peers *peers, struct peer *peer) {
    lookup_on_peer_connected(&get_cluster(peers)->lookup, peer);
    for (size_t i = 0; i < CLUSTER_CHANNEL_COUNT; i++)
        control_channel_on_peer_connected(&get_cluster(peers)->channels[i], peer);
    publications_on_peer_connected(&get_cluster(peers)->publications, peer);
    revocation_gossip_on_peer_connected(&get_cluster(peers)->revocation_gossip, peer);
    ticket_exchange_on_peer_connected(&get_cluster(peers)->tickets);
    ticket_exchange_send_keys(&get_cluster(peers)->tickets,
                              peers); /* immediately, so that a starting node has the keys before it admits clients */
}

/* Rejects the messages that `peer` never acknowledged with NOTICE_UNREACHABLE, and notifies every module. */
static void on_peer_disconnected(struct peers *peers, struct peer *peer, bool is_graceful) {
    struct cluster_frame frame;
    for (const struct block *block = peer->send_buffer.head; block != NULL; block = block->next)
        for (const uint8_t *cursor = block->bytes + block->start;
             cluster_frame_read(&cursor, block->bytes + block->end, &frame);)
            if (cluster_frame_is_message(&frame)) {
                const struct remote_message message = cluster_frame_to_message(&frame);
                remote_reject_message(peers->router, &message, NOTICE_UNREACHABLE);
            }
    if (!is_graceful)
        remote_report_gap(peers->router);
    lookup_on_peer_disconnected(&get_cluster(peers)->lookup, peer, is_graceful);
    for (size_t i = 0; i < CLUSTER_CHANNEL_COUNT; i++)
        control_channel_on_peer_disconnected(&get_cluster(peers)->channels[i], peer);
    publications_on_peer_disconnected(&get_cluster(peers)->publications, peer);
    barrier_on_peer_disconnected(&get_cluster(peers)->barrier, peer);
    remote_store_on_peer_disconnected(&get_cluster(peers)->store, peer);
}

static void on_attach(void *state, struct router *router) {
    struct cluster *cluster = state;
    cluster->peers.router = router;
    cluster->peers.context = remote_get_context(router);
}

static void on_message(void *cluster, const struct remote_message *message) {
    lookup_send_message(&((struct cluster *)cluster)->lookup, message);
}

static void on_whois(void *cluster, struct remote_requester requester, uint64_t hash) {
    lookup_resolve_name(&((struct cluster *)cluster)->lookup, requester, hash);
}

static void on_publication(void *cluster, const struct remote_publication *publication) {
    publications_send(&((struct cluster *)cluster)->publications, publication);
}

static void on_claim(void *cluster, const struct remote_claim *claim) {
    claims_send(&((struct cluster *)cluster)->peers, claim);
}

static void on_store_request(void *cluster, struct full_address from, struct byte_span packed) {
    remote_store_send_request(&((struct cluster *)cluster)->store, from, packed);
}

static void on_rejected(void *cluster, uint32_t peering_id, const struct remote_message *message, enum notice notice) {
    struct peers *peers = &((struct cluster *)cluster)->peers;
    struct peer *from = peers_find(peers, peering_id);
    const struct cluster_frame frame = {message->to, CLUSTER_FRAME_NOTICE, (uint8_t)notice, MESSAGE_PREFIX_BYTES, NULL};
    uint8_t *body = from != NULL ? peer_enqueue_required(peers, from, &frame) : NULL;
    if (body != NULL)
        memcpy(body, message->plaintext, MESSAGE_PREFIX_BYTES);
}

static void on_store_response(void *cluster, const struct store_response *response) {
    remote_store_send_response(&((struct cluster *)cluster)->store, response);
}

/* Does the periodic work of each tick, and updates the backplane gauges. */
static void run_maintenance(struct cluster *cluster) {
    struct peers *peers = &cluster->peers;
    struct stats *stats = &peers->context->stats;
    lookup_on_tick(&cluster->lookup);
    publications_send_gaps(&cluster->publications);
    remote_set_store_partitioned(peers->router, !peers->is_nats_up && peers_is_discovery_complete(peers));
    nats_connection_check_deadline(peers->nats);
    ticket_exchange_send_keys(&cluster->tickets, peers);
    stats->backplane_up = peers->is_nats_up;
    stats->backplane_nodes = 1 + (uint64_t)__builtin_popcountll(peers->connected_mask);
    stats->backplane_packets_dropped = nats_connection_get_dropped_count(peers->nats);
    stats->backplane_queued_bytes = cluster->lookup.pending_shares.total + cluster->store.deferred.bytes;
    PEERS_FOR_EACH (peer, peers)
        stats->backplane_queued_bytes += peer->send_buffer.bytes;
}

static bool on_iteration_end(void *state, bool is_tick) {
    struct cluster *cluster = state;
    struct node_status status = remote_store_get_status(&cluster->store);
    status.revocation_digest = revocations_get_digest(cluster->peers.context->config->revocations);
    peers_set_status(&cluster->peers, status);
    bool has_more_input = peers_receive_packets(&cluster->peers);
    remote_store_update_routing(&cluster->store);
    barrier_advance(&cluster->barrier, is_tick);
    for (size_t i = 0; i < CLUSTER_CHANNEL_COUNT; i++)
        control_channel_flush(&cluster->channels[i]);
    revocation_gossip_send_updates(&cluster->revocation_gossip);
    if (is_tick)
        run_maintenance(cluster);
    peers_send_packets(&cluster->peers, is_tick);
    if (cluster->peers.is_nats_up != (cluster->connected_since_ms != 0))
        cluster->connected_since_ms = cluster->peers.is_nats_up ? clock_monotonic_ns() / 1000000 : 0;
    return has_more_input;
}

struct cluster *cluster_new(const char *directory, const struct settings *settings, struct error *error) {
    struct cluster *cluster = calloc(1, sizeof *cluster);
    if (cluster == NULL) {
        error_format(error, "out of memory");
        return NULL;
    }
    struct peers *peers = &cluster->peers;
    struct keypair key = {0};
    cluster->handlers = (struct remote_handlers){.cluster = cluster,
                                                 .on_attach = on_attach,
                                                 .on_message = on_message,
                                                 .on_whois = on_whois,
                                                 .on_publication = on_publication,
                                                 .on_claim = on_claim,
                                                 .on_store_request = on_store_request,
                                                 .on_rejected = on_rejected,
                                                 .on_store_response = on_store_response,
                                                 .on_iteration_end = on_iteration_end};
    peers->handlers = (struct peers_handlers){on_peer_connected, on_frames, on_peer_disconnected};
    control_channel_init(&cluster->channels[CLUSTER_CHANNEL_COMMANDS], peers, CLUSTER_FRAME_CONTROL);
    control_channel_init(&cluster->channels[CLUSTER_CHANNEL_RENEWALS], peers, CLUSTER_FRAME_RENEWALS);
    revocation_gossip_init(&cluster->revocation_gossip, peers);
    presence_sync_init(&cluster->presence_sync, peers);
    cluster->barrier = (struct cluster_barrier){
        .peers = peers, .publications = &cluster->publications, .presence_sync = &cluster->presence_sync};
    if (keyfile_read(directory_join_path(directory, DIRECTORY_BACKPLANE_KEY).text, KEY_BACKPLANE, &key, error))
        peers->nats = nats_connection_new(directory, settings,
                                          packet_get_size(suite_get_default(), CLUSTER_FRAME_MAX_BYTES), error);
    peers->keys = (struct packet_keys){settings->kernel, suite_get_default(), {0}};
    memcpy(peers->keys.secret, key.secret, KEY_BYTES);
    sodium_memzero(&key, sizeof key);
    peers_init(peers);
    budget_set_limit(settings->max_memory);
    if (peers->nats != NULL &&
        ((lookup_init(&cluster->lookup, peers, settings->max_memory) &&
          remote_store_init(&cluster->store, peers, directory) && publications_init(&cluster->publications, peers)) ||
         error_set(error, "out of memory"))) {
        cluster->handlers.bloom = cluster->publications.local_bloom;
        return cluster;
    }
    cluster_free(cluster);
    return NULL;
}

const struct remote_handlers *cluster_get_handlers(const struct cluster *cluster) {
    return &cluster->handlers;
}

bool cluster_start(struct cluster *cluster, struct error *error) {
    return nats_connection_start(cluster->peers.nats, cluster->peers.subjects, &cluster->peers.context->wakeup) ||
           error_set(error, "cannot start a thread; raise the limit on processes");
}

struct revocation_batch cluster_dequeue_revocations(struct cluster *cluster) {
    return revocation_gossip_dequeue_received(&cluster->revocation_gossip);
}

struct cluster_progress cluster_get_progress(const struct cluster *cluster) {
    uint64_t since_ms = cluster->connected_since_ms;
    return (struct cluster_progress){.has_reached_nats = since_ms != 0,
                                     .has_revocations = cluster->revocation_gossip.matches_peers,
                                     .connected_ms = since_ms != 0 ? clock_monotonic_ns() / 1000000 - since_ms : 0};
}

void cluster_listen_for_control(struct cluster *cluster, enum cluster_channel channel, uv_async_t *listener) {
    control_channel_set_listener(&cluster->channels[channel], listener);
}

void cluster_send_control(struct cluster *cluster, enum cluster_channel channel, struct control_message *message) {
    control_channel_send(&cluster->channels[channel], message);
}

struct control_message *cluster_receive_control(struct cluster *cluster, enum cluster_channel channel) {
    return control_channel_receive(&cluster->channels[channel]);
}

size_t cluster_list_peers(struct cluster *cluster, uint32_t peering_ids[CLUSTER_MAX_PEERS]) {
    return control_channel_list_peers(&cluster->channels[CLUSTER_CHANNEL_COMMANDS], peering_ids);
}

/* Returns whether no data is queued and no store request is outstanding. Runs on the cluster thread. */
static bool is_drained(void *state) {
    struct cluster *cluster = state;
    run_maintenance(cluster);
    return cluster->peers.context->stats.backplane_queued_bytes == 0 && cluster->store.requests.allocated_count == 0 &&
           remote_is_store_idle(cluster->peers.router);
}

static bool leave_cluster(void *cluster) {
    peers_leave_cluster(&((struct cluster *)cluster)->peers);
    return on_iteration_end(cluster, true);
}

void cluster_leave(struct cluster *cluster, struct relay *relay, uint64_t timeout_ms) {
    uint64_t deadline_ns = clock_monotonic_ns() + timeout_ms * 1000000;
    while (!relay_call_cluster(relay, is_drained) && clock_monotonic_ns() < deadline_ns)
        uv_sleep(DRAIN_POLL_MS);
    relay_call_cluster(relay, leave_cluster);
    nats_connection_stop(cluster->peers.nats);
}

void cluster_free(struct cluster *cluster) {
    if (cluster == NULL)
        return;
    nats_connection_free(cluster->peers.nats);
    lookup_destroy(&cluster->lookup);
    remote_store_destroy(&cluster->store);
    for (size_t i = 0; i < CLUSTER_CHANNEL_COUNT; i++)
        control_channel_destroy(&cluster->channels[i]);
    publications_destroy(&cluster->publications);
    presence_sync_destroy(&cluster->presence_sync);
    revocation_gossip_destroy(&cluster->revocation_gossip);
    sodium_memzero(cluster, sizeof *cluster);
    free(cluster);
}

#include "server/admin/peer_renewals.h"

#include <stdlib.h>

#include "common/bytes.h"
#include "server/credentials/renewal_batch.h"

enum { POLL_INTERVAL_MS = 500, STARTUP_POLL_INTERVAL_MS = 50, RESPONSE_TIMEOUT_MS = 10000 };
enum { INDEX_OFFSET = 8, REQUEST_BYTES = 16, BATCH_OFFSET = 1 };

/* As after_us: no renewal is later, so the response has only a digest. */
static constexpr uint64_t DIGEST_ONLY = UINT64_MAX;

static struct renewal_peer *find_peer(struct peer_renewals *sync, uint32_t peer_id) {
    for (size_t i = 0; i < sync->peer_count; i++)
        if (sync->peers[i].peer_id == peer_id)
            return &sync->peers[i];
    return NULL;
}

static void send_response(const struct node *node, const struct control_message *request) {
    struct control_message *response =
        request->length >= REQUEST_BYTES ? malloc(sizeof *response + RENEWAL_BATCH_MAX_BYTES) : NULL;
    if (response == NULL)
        return;
    *response =
        (struct control_message){.peering_id = request->peering_id, .token = request->token, .signal = CONTROL_CHUNK};
    const struct renewals *renewals = node->config->renewals;
    uint64_t after_us = load_be64(request->bytes);
    size_t index = after_us == DIGEST_ONLY ? SIZE_MAX : load_be64(request->bytes + INDEX_OFFSET);
    struct renewal_batch_header header = {.digest = renewals_get_digest(renewals)};
    if (after_us != DIGEST_ONLY)
        header.authorities = *renewals_get_authorities(renewals);
    size_t length = BATCH_OFFSET + renewal_batch_write_header(&header, response->bytes + BATCH_OFFSET);
    length += renewals_copy(renewals, after_us, &index, response->bytes + length, RENEWAL_BATCH_MAX_BYTES - length);
    header.sequence = index < renewals_get_count(renewals) ? index : 0;
    renewal_batch_write_header(&header, response->bytes + BATCH_OFFSET);
    response->bytes[0] = node->startup_blocker == NULL;
    response->length = length;
    cluster_send_control(node->cluster, CLUSTER_CHANNEL_RENEWALS, response);
}

/* ---- Fetching ---- */

static void poll_next_peer(struct peer_renewals *sync);

static void on_response_timeout(uv_timer_t *timer) {
    poll_next_peer(timer->data);
}

static void send_request(struct peer_renewals *sync) {
    struct control_message *request = malloc(sizeof *request + REQUEST_BYTES);
    uv_timer_start(&sync->timer, on_response_timeout, RESPONSE_TIMEOUT_MS, 0);
    if (request == NULL)
        return;
    *request = (struct control_message){.peering_id = sync->peers[sync->peer_index].peer_id,
                                        .token = ++sync->token,
                                        .signal = CONTROL_OPEN,
                                        .length = REQUEST_BYTES};
    store_be64(request->bytes, sync->after_us);
    store_be64(request->bytes + INDEX_OFFSET, sync->next_index);
    sync->awaits_response = true;
    cluster_send_control(sync->node->cluster, CLUSTER_CHANNEL_RENEWALS, request);
}

static void begin_fetch(struct peer_renewals *sync, uint64_t after_us) {
    sync->after_us = after_us;
    sync->next_index = 0;
    send_request(sync);
}

static void begin_poll_cycle(uv_timer_t *timer) {
    struct peer_renewals *sync = timer->data;
    uint32_t peer_ids[CLUSTER_MAX_PEERS];
    struct renewal_peer peers[CLUSTER_MAX_PEERS];
    size_t count = cluster_list_peers(sync->node->cluster, peer_ids);
    for (size_t i = 0; i < count; i++) {
        const struct renewal_peer *existing = find_peer(sync, peer_ids[i]);
        peers[i] = existing != NULL ? *existing : (struct renewal_peer){.peer_id = peer_ids[i]};
    }
    memcpy(sync->peers, peers, count * sizeof *peers);
    sync->peer_count = count;
    sync->peer_index = SIZE_MAX;
    poll_next_peer(sync);
}

static void poll_next_peer(struct peer_renewals *sync) {
    sync->awaits_response = false;
    renewal_updates_clear(&sync->merge.pending);
    if (++sync->peer_index < sync->peer_count)
        begin_fetch(sync, DIGEST_ONLY);
    else
        uv_timer_start(&sync->timer, begin_poll_cycle,
                       sync->node->startup_blocker != NULL ? STARTUP_POLL_INTERVAL_MS : POLL_INTERVAL_MS, 0);
}

static void record_merged(struct peer_renewals *sync) {
    sync->peers[sync->peer_index].has_merged = true;
    sync->peers[sync->peer_index].merged_digest = sync->digest;
    poll_next_peer(sync);
}

static void handle_digest(struct peer_renewals *sync, uint64_t digest) {
    const struct renewals *local_renewals = sync->node->config->renewals;
    struct renewal_peer *peer = &sync->peers[sync->peer_index];
    bool is_merged = digest == renewals_get_digest(local_renewals) || digest == renewals_get_digest(NULL);
    for (size_t i = 0; i < sync->peer_count; i++)
        is_merged |= sync->peers[i].merged_digest == digest;
    sync->digest = digest;
    if (is_merged)
        record_merged(sync);
    else
        begin_fetch(sync, peer->fetched_digest == digest ? 0 : renewals_get_latest_us(local_renewals));
}

/* Continues the fetch. Call it only once everything received so far is buffered or applied. */
static void continue_fetch(struct peer_renewals *sync) {
    if (!sync->is_fetch_complete) {
        send_request(sync);
    } else if (sync->after_us == 0) {
        record_merged(sync);
    } else {
        sync->peers[sync->peer_index].fetched_digest = sync->digest;
        begin_fetch(sync, DIGEST_ONLY);
    }
}

static void begin_merge(uv_timer_t *timer) {
    struct peer_renewals *sync = timer->data;
    renewal_merge_begin(&sync->merge, timer->loop);
}

static void on_merged(struct renewal_merge *merge, bool succeeded) {
    struct peer_renewals *sync = CONTAINER_OF(merge, struct peer_renewals, merge);
    if (succeeded)
        continue_fetch(sync);
    else
        uv_timer_start(&sync->timer, begin_merge, RENEWAL_MERGE_RETRY_MS, 0);
}

static void handle_response(struct peer_renewals *sync, const struct control_message *response) {
    struct renewal_batch_header header;
    const uint8_t *batch = response->bytes + BATCH_OFFSET;
    size_t length = response->length - MIN(response->length, (size_t)BATCH_OFFSET);
    size_t header_length = renewal_batch_read_header(batch, length, &header);
    sync->awaits_response = false;
    uv_timer_stop(&sync->timer);
    /* An index is valid only within one set of renewals, so a fetch from a set that has changed starts again. */
    if (header_length == 0 || (sync->after_us != DIGEST_ONLY && header.digest != sync->digest)) {
        poll_next_peer(sync);
        return;
    }
    sync->peers[sync->peer_index].is_admitting = response->bytes[0] != 0;
    if (sync->after_us == DIGEST_ONLY) {
        handle_digest(sync, header.digest);
        return;
    }
    struct renewal_updates *pending = &sync->merge.pending;
    bool is_added =
        renewal_updates_add(pending, sync->node->config->renewals, batch + header_length, length - header_length);
    pending->authorities = header.authorities;
    sync->is_fetch_complete = is_added && header.sequence == 0;
    if (is_added)
        sync->next_index = header.sequence;
    if (pending->count > 0 && (!is_added || sync->is_fetch_complete))
        begin_merge(&sync->timer);
    else if (is_added)
        continue_fetch(sync);
    else
        poll_next_peer(sync);
}

static void handle_messages(uv_async_t *receiver) {
    struct peer_renewals *sync = receiver->data;
    struct control_message *message;
    for (; (message = cluster_receive_control(sync->node->cluster, CLUSTER_CHANNEL_RENEWALS)) != NULL; free(message)) {
        bool is_awaited = sync->awaits_response && message->peering_id == sync->peers[sync->peer_index].peer_id;
        if (message->signal == CONTROL_OPEN) {
            send_response(sync->node, message);
        } else if (is_awaited && message->signal == CONTROL_NODE_LOST) {
            poll_next_peer(sync);
        } else if (is_awaited && message->token == sync->token) {
            handle_response(sync, message);
        }
    }
}

bool peer_renewals_are_merged(struct peer_renewals *sync, bool *has_admitting_peer) {
    uint32_t peer_ids[CLUSTER_MAX_PEERS];
    size_t count = cluster_list_peers(sync->node->cluster, peer_ids);
    *has_admitting_peer = false;
    for (size_t i = 0; i < count; i++) {
        const struct renewal_peer *peer = find_peer(sync, peer_ids[i]);
        if (peer == NULL || !peer->has_merged)
            return false;
        *has_admitting_peer |= peer->is_admitting;
    }
    return true;
}

bool peer_renewals_start(struct peer_renewals *sync, uv_loop_t *loop, struct node *node) {
    if (node->cluster == NULL)
        return true;
    if (uv_async_init(loop, &sync->receiver, handle_messages) != 0)
        return false;
    sync->node = sync->merge.node = node;
    sync->merge.on_done = on_merged;
    uv_timer_init(loop, &sync->timer);
    sync->receiver.data = sync->timer.data = sync;
    cluster_listen_for_control(node->cluster, CLUSTER_CHANNEL_RENEWALS, &sync->receiver);
    uv_timer_start(&sync->timer, begin_poll_cycle, 0, 0);
    return true;
}

void peer_renewals_stop(struct peer_renewals *sync) {
    if (sync->node == NULL)
        return;
    sync->merge.is_stopping = true;
    cluster_listen_for_control(sync->node->cluster, CLUSTER_CHANNEL_RENEWALS, NULL);
    uv_close((uv_handle_t *)&sync->receiver, NULL);
    uv_close((uv_handle_t *)&sync->timer, NULL);
}

void peer_renewals_destroy(struct peer_renewals *sync) {
    renewal_updates_clear(&sync->merge.pending);
}

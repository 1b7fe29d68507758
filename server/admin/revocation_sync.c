#include "server/admin/revocation_sync.h"

#include "common/bytes.h"
#include "server/base/log.h"

enum { POLL_INTERVAL_MS = 250 };

static void send_request(uv_timer_t *timer) {
    struct revocation_sync *sync = timer->data;
    const struct revocations *list = sync->slot.node->config->revocations;
    uint8_t request[REVOCATION_MESSAGE_MAX_BYTES];
    size_t length = REVOCATION_REQUEST_HEADER_BYTES;
    request[0] = (uint8_t)sync->operation;
    memcpy(request + 1, sync->cursor, sizeof sync->cursor);
    if (sync->generation != revocations_get_generation(list))
        sync->sent_count = 0;
    sync->generation = revocations_get_generation(list);
    sync->sending_count = sync->sent_count;
    while (sync->has_merged && sync->operation == REVOCATIONS_ADD &&
           sync->sending_count < revocations_get_history_length(list) &&
           length + REVOCATION_ENTRY_MAX_BYTES <= sizeof request) {
        struct revocation revocation = revocations_get_history_entry(list, sync->sending_count++);
        length += revocation_entry_encode(&revocation, request + length);
    }
    struct store_request store_request = {
        .kind = STORE_REVOCATIONS, .body = {request, length}, .max_response = sizeof sync->response};
    store_request_slot_send(&sync->slot, &store_request, sync->response);
}

void revocation_sync_flush(struct revocation_sync *sync) {
    sync->is_flushing = sync->is_started;
    if (sync->is_started && sync->slot.caller_id == 0)
        uv_timer_start(&sync->timer, send_request, 0, 0);
}

/* Adds those of `entries` that the node lacks to its pending batch. Returns false if allocation fails. */
static bool queue_fetched(struct node *node, struct byte_span entries) {
    for (struct revocation revocation; revocation_entry_decode(&entries, &revocation);) {
        uint64_t name = name_hash(revocation.group, revocation.name);
        if (!config_is_revoked(node->config, revocation.group, name, revocation.until_us) &&
            !revocation_batch_add(&node->updates.from_store, &revocation, name))
            return false;
    }
    return true;
}

/* Handles the response to a fetch or a clear. Returns whether to send the next request at once. */
static bool handle_page(struct revocation_sync *sync, size_t length) {
    const uint8_t *response = sync->response;
    if (!queue_fetched(sync->slot.node, (struct byte_span){response + REVOCATION_RESPONSE_HEADER_BYTES,
                                                           length - REVOCATION_RESPONSE_HEADER_BYTES}))
        return false;
    memcpy(sync->cursor, response + REVOCATION_RESPONSE_CURSOR_OFFSET, sizeof sync->cursor);
    if (response[REVOCATION_RESPONSE_HAS_MORE_OFFSET] != 0)
        return true;
    if (sync->operation == REVOCATIONS_CLEAR)
        log_message(LOG_LEVEL_WARNING,
                    "replacing the store's revocations with this node's (store.replace_revocations)");
    sync->operation = REVOCATIONS_ADD;
    sync->has_merged = true;
    return true;
}

/* Chooses the next operation from the store's digest. Returns whether to send it at once. A difference that outlasts
 * one poll is not a revocation in transit: the node then fetches the whole list, and then sends its own again. */
static bool compare_digests(struct revocation_sync *sync, uint64_t store_digest) {
    const struct revocations *list = sync->slot.node->config->revocations;
    uint64_t local_digest = revocations_get_digest(list);
    if (sync->generation != revocations_get_generation(list))
        return true;
    sync->sent_count = local_digest == store_digest ? revocations_get_history_length(list) : sync->sending_count;
    sync->has_merged |= local_digest == store_digest;
    if (sync->has_merged && sync->sent_count < revocations_get_history_length(list))
        return true;
    bool is_unchanged = local_digest == sync->local_digest && store_digest == sync->store_digest;
    sync->mismatch_count = is_unchanged && local_digest != store_digest ? MIN(sync->mismatch_count + 1, 5U) : 0;
    sync->local_digest = local_digest;
    sync->store_digest = store_digest;
    if (!sync->has_merged || sync->mismatch_count == 2)
        sync->operation = REVOCATIONS_FETCH;
    else if (sync->mismatch_count == 4)
        sync->sent_count = 0;
    return !sync->has_merged;
}

/* Processes the response and schedules the next request. Store errors are logged by the store. */
static void handle_response(struct store_request_slot *slot, enum store_status status, size_t length) {
    struct revocation_sync *sync = CONTAINER_OF(slot, struct revocation_sync, slot);
    bool sends_now = status == STORE_OK && length >= REVOCATION_RESPONSE_HEADER_BYTES &&
                     (sync->operation == REVOCATIONS_ADD ? compare_digests(sync, load_be64(sync->response))
                                                         : handle_page(sync, length));
    sync->is_flushing &= sends_now;
    uv_timer_start(&sync->timer, send_request, sends_now ? 0 : POLL_INTERVAL_MS, 0);
}

void revocation_sync_start(struct revocation_sync *sync, uv_loop_t *loop, struct node *node) {
    const struct settings *settings = &node->config->settings;
    if (!settings->store_enabled || !settings_use_postgres(settings) || !settings_have_backplane(settings))
        return;
    sync->is_started = true;
    sync->operation = settings->store_replace_revocations ? REVOCATIONS_CLEAR : REVOCATIONS_ADD;
    store_request_slot_init(&sync->slot, loop, node, handle_response);
    uv_timer_init(loop, &sync->timer);
    sync->timer.data = sync;
    uv_timer_start(&sync->timer, send_request, 0, 0);
}

void revocation_sync_stop(struct revocation_sync *sync) {
    if (!sync->is_started)
        return;
    sync->is_started = false;
    store_request_slot_close(&sync->slot);
    uv_close((uv_handle_t *)&sync->timer, NULL);
}

#include "server/admin/renewal_sync.h"

#include <stdlib.h>

#include "server/admin/renewal_merge.h"
#include "server/admin/store_request.h"
#include "server/credentials/renewal_batch.h"

enum { POLL_INTERVAL_MS = 500 };

#define SEQUENCE_UNKNOWN UINT64_MAX

/* The steps to try, in order, while the two digests differ and neither changes. */
enum repair_step { REPAIR_UPLOAD_RECENT, REPAIR_UPLOAD_ALL, REPAIR_FETCH_ALL, REPAIR_EXHAUSTED };

struct renewal_sync {
    struct node *node;
    uv_timer_t timer;
    struct store_request_slot slot;
    struct renewal_merge merge;
    bool is_settled;             /* see renewal_sync_is_settled */
    bool has_merged, has_failed; /* see renewal_sync_has_merged */
    uint64_t sequence;           /* of the last store renewal received; initially SEQUENCE_UNKNOWN */
    uint64_t last_match_us;      /* the latest renewed_us when the digests last matched */
    uint64_t local_digest, store_digest;
    enum repair_step repair_step;

    struct renewals *upload_set; /* the renewals being uploaded, or NULL */
    uint64_t upload_after_us;
    size_t upload_index, upload_next_index;

    uint8_t response[RENEWAL_BATCH_MAX_BYTES];
};

static void send_request(uv_timer_t *timer);

static void schedule_request(struct renewal_sync *sync, uint64_t delay_ms) {
    sync->is_settled = delay_ms > 0;
    uv_timer_start(&sync->timer, send_request, delay_ms, 0);
}

static const struct renewals *get_local_renewals(const struct renewal_sync *sync) {
    return sync->node->config->renewals;
}

static void send_request(uv_timer_t *timer) {
    struct renewal_sync *sync = timer->data;
    uint8_t bytes[RENEWAL_BATCH_MAX_BYTES];
    struct renewal_batch_header header = {.sequence = sync->sequence,
                                          .authorities = *renewals_get_authorities(sync->upload_set)};
    size_t length = renewal_batch_write_header(&header, bytes);
    sync->upload_next_index = sync->upload_index;
    length += renewals_copy(sync->upload_set, sync->upload_after_us, &sync->upload_next_index, bytes + length,
                            sizeof bytes - length);
    struct store_request request = {
        .kind = STORE_RENEWALS, .body = {bytes, length}, .max_response = sizeof sync->response};
    store_request_slot_send(&sync->slot, &request, sync->response);
}

static void on_merged(struct renewal_merge *merge, bool succeeded) {
    schedule_request(CONTAINER_OF(merge, struct renewal_sync, merge), succeeded ? 0 : RENEWAL_MERGE_RETRY_MS);
}

/* ---- The store's response ---- */

/* Compares `store_digest` with the local one and, if they differ, prepares the next repair step. Returns whether it
 * did. */
static bool start_repair_step(struct renewal_sync *sync, uint64_t store_digest) {
    uint64_t local_digest = renewals_get_digest(get_local_renewals(sync));
    if (local_digest == store_digest) {
        sync->last_match_us = renewals_get_latest_us(get_local_renewals(sync));
        sync->repair_step = REPAIR_UPLOAD_RECENT;
        return false;
    }
    if (local_digest != sync->local_digest || store_digest != sync->store_digest)
        sync->repair_step = REPAIR_UPLOAD_RECENT;
    sync->local_digest = local_digest;
    sync->store_digest = store_digest;
    if (sync->repair_step == REPAIR_EXHAUSTED)
        return false;
    if (sync->repair_step == REPAIR_FETCH_ALL) {
        sync->sequence = 0;
    } else {
        sync->upload_set = renewals_retain(sync->node->config->renewals);
        sync->upload_after_us = sync->repair_step == REPAIR_UPLOAD_RECENT ? sync->last_match_us : 0;
        sync->upload_index = 0;
    }
    sync->repair_step++;
    return true;
}

static void handle_batch(struct renewal_sync *sync, size_t length) {
    struct renewal_batch_header header;
    size_t header_length = renewal_batch_read_header(sync->response, length, &header);
    sync->upload_index = sync->upload_next_index;
    if (sync->upload_index == renewals_get_count(sync->upload_set)) {
        renewals_release(sync->upload_set);
        sync->upload_set = NULL;
    }
    if (sync->sequence == SEQUENCE_UNKNOWN) {
        sync->sequence = header.digest == renewals_get_digest(get_local_renewals(sync)) ? header.sequence : 0;
        schedule_request(sync, 0);
        return;
    }
    bool is_added = renewal_updates_add(&sync->merge.pending, get_local_renewals(sync), sync->response + header_length,
                                        length - header_length);
    bool has_more = length > header_length || sync->upload_set != NULL;
    if (is_added)
        sync->sequence = header.sequence;
    sync->merge.pending.authorities = header.authorities;
    sync->has_merged |= is_added && length == header_length && sync->merge.pending.count == 0;
    if (sync->merge.pending.count > 0 && (!is_added || !has_more))
        renewal_merge_begin(&sync->merge, sync->timer.loop);
    else
        schedule_request(sync, is_added && (has_more || start_repair_step(sync, header.digest)) ? 0 : POLL_INTERVAL_MS);
}

/* A store error is logged by the store; the request is retried after the poll interval. */
static void handle_response(struct store_request_slot *slot, enum store_status status, size_t length) {
    struct renewal_sync *sync = CONTAINER_OF(slot, struct renewal_sync, slot);
    sync->has_failed = status != STORE_OK && status != STORE_BUSY;
    if (status == STORE_OK)
        handle_batch(sync, length);
    else
        schedule_request(sync, POLL_INTERVAL_MS);
}

void renewal_sync_refresh(struct renewal_sync *sync) {
    if (sync == NULL)
        return;
    sync->has_failed = sync->is_settled = false;
    if (uv_is_active((uv_handle_t *)&sync->timer))
        schedule_request(sync, 0);
}

bool renewal_sync_is_settled(const struct renewal_sync *sync) {
    return sync == NULL || sync->is_settled;
}

bool renewal_sync_has_merged(const struct renewal_sync *sync) {
    return sync == NULL || sync->has_merged ||
           (sync->has_failed && !settings_use_postgres(&sync->node->config->settings));
}

bool renewal_sync_start(uv_loop_t *loop, struct node *node, struct renewal_sync **sync) {
    const struct settings *settings = &node->config->settings;
    if (!settings->store_enabled || !settings_have_backplane(settings))
        return true;
    struct renewal_sync *new_sync = *sync = calloc(1, sizeof *new_sync);
    if (new_sync == NULL)
        return false;
    new_sync->node = node;
    new_sync->sequence = SEQUENCE_UNKNOWN;
    uv_timer_init(loop, &new_sync->timer);
    new_sync->timer.data = new_sync;
    new_sync->merge.node = node;
    new_sync->merge.on_done = on_merged;
    store_request_slot_init(&new_sync->slot, loop, node, handle_response);
    schedule_request(new_sync, 0);
    return true;
}

void renewal_sync_stop(struct renewal_sync *sync) {
    if (sync == NULL)
        return;
    sync->merge.is_stopping = true;
    store_request_slot_close(&sync->slot);
    uv_close((uv_handle_t *)&sync->timer, NULL);
}

void renewal_sync_free(struct renewal_sync *sync) {
    if (sync == NULL)
        return;
    renewals_release(sync->upload_set);
    renewal_updates_clear(&sync->merge.pending);
    free(sync);
}

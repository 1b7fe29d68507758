#include "server/admin/credential_sync.h"

#include <sys/stat.h>
#include <unistd.h>

#include "common/prng.h"
#include "server/base/log.h"
#include "server/credentials/credential_batch.h"

enum { POLL_INTERVAL_MS = 500, LOCK_RETRY_MS = 20, MAX_REQUEST_BYTES = 32000 };

/* Returns 0 during a scan, which has no checkpoint until it ends; and for an empty register, so that a relay which
 * has never been used leaves its store empty. */
static uint64_t get_checkpoint(const struct credential_sync *sync, const struct credential_export_cursor *cursor) {
    return cursor->phase == EXPORT_FOLLOW_LOG && !cursor->is_empty ? prng_mix(cursor->version + sync->node_id) | 1 : 0;
}

static void send_changes(uv_timer_t *timer);

static void schedule_send(struct credential_sync *sync, uint64_t delay_ms) {
    uv_timer_start(&sync->timer, send_changes, delay_ms, 0);
}

static void complete_flush(struct credential_sync *sync) {
    sync->completed_flush = sync->sent_flush;
    schedule_send(sync, sync->requested_flush != sync->completed_flush ? 0 : POLL_INTERVAL_MS);
}

/* Writes the header of `request`, which has `entry_bytes` of entries after it, and sends it. */
static void send_batch(struct credential_sync *sync, uint8_t *request, size_t entry_bytes, bool is_incomplete) {
    request[0] = CREDENTIAL_BATCH_FROM_CREDENTIAL_DB | (is_incomplete ? CREDENTIAL_BATCH_INCOMPLETE : 0);
    store_be64(request + CREDENTIAL_BATCH_EXPECTED_OFFSET, get_checkpoint(sync, &sync->cursor));
    store_be64(request + CREDENTIAL_BATCH_CHECKPOINT_OFFSET, get_checkpoint(sync, &sync->next_cursor));
    sync->last_request_ms = uv_now(sync->timer.loop);
    store_request_slot_send(&sync->slot,
                            &(struct store_request){.kind = STORE_CREDENTIALS,
                                                    .body = {request, CREDENTIAL_BATCH_HEADER_BYTES + entry_bytes}},
                            NULL);
}

/* Retries a read of the locked database later. Meanwhile sends an empty batch every POLL_INTERVAL_MS, so that the store
 * does not time out an unfinished scan and reject the names that it lacks. */
static void handle_locked_database(struct credential_sync *sync) {
    if (uv_now(sync->timer.loop) < sync->last_request_ms + POLL_INTERVAL_MS) {
        schedule_send(sync, LOCK_RETRY_MS);
        return;
    }
    uint8_t request[CREDENTIAL_BATCH_HEADER_BYTES];
    sync->is_heartbeat = true;
    sync->next_cursor = sync->cursor;
    send_batch(sync, request, 0, sync->cursor.phase != EXPORT_FOLLOW_LOG || sync->has_more);
}

/* Timer callback: sends the next page of changes. An empty request is sent too, since its response shows whether the
 * store was restored or replaced. */
static void send_changes(uv_timer_t *timer) {
    struct credential_sync *sync = timer->data;
    const char *directory = sync->slot.node->directory;
    uint8_t request[MAX_REQUEST_BYTES];
    struct credential_export_page page = {.entries = request + CREDENTIAL_BATCH_HEADER_BYTES,
                                          .capacity = sizeof request - CREDENTIAL_BATCH_HEADER_BYTES};
    struct error error;
    uint64_t status_hash = credential_export_hash_file_status(directory);
    bool is_unchanged = status_hash == sync->status_hash && sync->requested_flush == sync->completed_flush;
    sync->sent_flush = sync->requested_flush;
    sync->next_cursor = sync->cursor;
    sync->status_hash = 0;
    if (!is_unchanged && !credential_export_read(directory, &sync->next_cursor, &page, &error)) {
        if (page.is_locked) {
            handle_locked_database(sync);
            return;
        }
        log_rate_limited("credential directory", "cannot copy register.db to the credential directory: %s", error.text);
        complete_flush(sync);
        return;
    }
    if (sync->cursor.phase == EXPORT_START)
        sync->cursor = sync->next_cursor;
    sync->has_more = page.has_more;
    sync->status_hash = page.has_more ? 0 : status_hash;
    sync->is_heartbeat = false;
    send_batch(sync, request, page.length, page.has_more);
}

/* Advances or rewinds the cursor and schedules the next request. Store errors are logged by the store. */
static void handle_response(struct store_request_slot *slot, enum store_status status, size_t) {
    struct credential_sync *sync = CONTAINER_OF(slot, struct credential_sync, slot);
    if (status == STORE_OK)
        sync->cursor = sync->next_cursor;
    else
        sync->status_hash = 0;
    if (status == STORE_MISSING)
        credential_export_rewind(&sync->cursor);
    if (sync->is_heartbeat || status == STORE_MISSING || (status == STORE_OK && sync->has_more))
        schedule_send(sync, 0);
    else
        complete_flush(sync);
}

/* Derives an ID from the host name and the state directory's inode. It need not be stable: a change costs one full
 * scan. */
static uint64_t make_node_id(const char *directory) {
    char host[HOST_NAME_MAX + 1] = "";
    struct stat status = {0};
    gethostname(host, sizeof host - 1);
    stat(directory_get_state_directory(directory), &status);
    uint64_t id = status.st_ino;
    for (const char *next = host; *next != '\0'; next++)
        id = prng_mix(id + (uint8_t)*next);
    return id;
}

void credential_sync_start(struct credential_sync *sync, uv_loop_t *loop, struct node *node) {
    if (!node->config->settings.store_enabled)
        return;
    sync->is_started = true;
    sync->node_id = make_node_id(node->directory);
    store_request_slot_init(&sync->slot, loop, node, handle_response);
    uv_timer_init(loop, &sync->timer);
    sync->timer.data = sync;
    schedule_send(sync, 0);
}

void credential_sync_stop(struct credential_sync *sync) {
    if (!sync->is_started)
        return;
    sync->is_started = false;
    store_request_slot_close(&sync->slot);
    uv_close((uv_handle_t *)&sync->timer, NULL);
}

uint64_t credential_sync_flush(struct credential_sync *sync) {
    if (sync->is_started && sync->slot.caller_id == 0)
        schedule_send(sync, 0);
    return ++sync->requested_flush;
}

bool credential_sync_is_flushed(const struct credential_sync *sync, uint64_t flush) {
    return !sync->is_started || sync->completed_flush >= flush;
}

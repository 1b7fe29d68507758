#include "server/node/node_updates.h"

#include <unistd.h>

#include "server/base/directory.h"
#include "server/base/log.h"
#include "server/node/node.h"

enum { POLL_MS = 20, SAVE_RETRY_MS = 1000, SAVE_FAILURE_BACKOFF_MS = 30000 };

/* Runs on the thread pool. Received revocations are merged immediately, but saved only by the next poll that receives
 * none, since a long file is slow to write. Saving is also deferred while a command holds the write lock. */
static void merge_updates(uv_work_t *work) {
    struct node *node = work->data;
    struct node_updates *updates = &node->updates;
    int lock_fd = updates->is_saving ? directory_try_write_lock(directory_get_state_directory(node->directory)) : -1;
    updates->merged_list =
        revocations_merge_updates(node->directory, updates->base_list, &updates->batch, lock_fd >= 0, &updates->error);
    if (lock_fd >= 0)
        close(lock_fd);
    revocation_batch_clear(&updates->batch);
}

/* Logs `error` unless it is empty, and returns whether it did. */
static bool log_save_error(const struct error *error) {
    bool failed = error->text[0] != '\0';
    if (failed)
        log_rate_limited("revocations", "cannot save another node's revocations: %s", error->text);
    return failed;
}

/* Makes a last attempt to save `list` at shutdown. If it fails, the other nodes resend the revocations after a
 * restart. */
static void save_at_stop(const struct node *node, const struct revocations *list) {
    int lock_fd =
        revocations_need_saving(list) ? directory_try_write_lock(directory_get_state_directory(node->directory)) : -1;
    if (lock_fd < 0)
        return;
    struct error error = {0};
    revocations_release(revocations_merge_updates(node->directory, list, &(struct revocation_batch){0}, true, &error));
    close(lock_fd);
    log_save_error(&error);
}

/* Runs on the main thread after merge_updates: puts the merged list into effect, and schedules a retry if saving
 * failed. */
static void on_merge_done(uv_work_t *work, int status) {
    (void)status;
    struct node *node = work->data;
    struct node_updates *updates = &node->updates;
    bool failed = log_save_error(&updates->error);
    struct revocations *list = updates->merged_list;
    if (list != NULL &&
        node->config->revocations != updates->base_list) { /* the files were reloaded during the merge */
        list = revocations_reload(node->directory, updates->merged_list, &updates->error);
        revocations_release(updates->merged_list);
    }
    if (failed || (updates->is_saving && list != NULL && revocations_need_saving(list)))
        updates->save_retry_at_ms = uv_now(work->loop) + (failed ? SAVE_FAILURE_BACKOFF_MS : SAVE_RETRY_MS);
    if (list != NULL && node->relay == NULL)
        save_at_stop(node, list);
    if (list != NULL && node->relay != NULL)
        node_apply_revocations(node, list, &updates->error);
    else
        revocations_release(list);
    revocations_release(updates->base_list);
    updates->is_work_queued = false;
}

static bool is_save_due(const struct node *node) {
    return revocations_need_saving(node->config->revocations) &&
           uv_now(node->updates.timer.loop) >= node->updates.save_retry_at_ms;
}

bool node_updates_are_idle(const struct node *node) {
    return !node->updates.is_work_queued && node->updates.from_store.count == 0 && !is_save_due(node);
}

static void poll_cluster(uv_timer_t *timer) {
    struct node *node = timer->data;
    struct node_updates *updates = &node->updates;
    if (updates->is_work_queued)
        return;
    updates->batch = cluster_dequeue_revocations(node->cluster);
    if (updates->batch.count == 0) {
        updates->batch = updates->from_store;
        updates->from_store = (struct revocation_batch){0};
    }
    if (updates->batch.count > 0 || is_save_due(node)) {
        updates->base_list = revocations_retain(node->config->revocations);
        updates->is_work_queued = true;
        updates->is_saving = updates->batch.count == 0;
        uv_queue_work(timer->loop, &updates->work, merge_updates, on_merge_done);
    }
}

void node_updates_start(struct node *node, uv_loop_t *loop) {
    uv_timer_init(loop, &node->updates.timer);
    node->updates.timer.data = node->updates.work.data = node;
    uv_timer_start(&node->updates.timer, poll_cluster, POLL_MS, POLL_MS);
}

void node_updates_stop(struct node *node) {
    uv_close((uv_handle_t *)&node->updates.timer, NULL);
    revocation_batch_clear(&node->updates.from_store);
    if (!node->updates.is_work_queued)
        save_at_stop(node, node->config->revocations);
}

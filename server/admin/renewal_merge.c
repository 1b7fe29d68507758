#include "server/admin/renewal_merge.h"

#include <pthread.h>

#include "server/base/log.h"

/* Runs on the thread pool. Merges are serialized, since one that found the credential database locked would skip it. */
static void save_renewals(uv_work_t *work) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    struct renewal_merge *merge = work->data;
    pthread_mutex_lock(&mutex);
    merge->is_saved = renewal_updates_save(&merge->pending, merge->node->directory, &merge->trusted,
                                           &merge->is_stopping, &merge->error);
    pthread_mutex_unlock(&mutex);
}

static void apply_renewals(uv_work_t *work, int) {
    struct renewal_merge *merge = work->data;
    if (merge->is_stopping)
        return;
    bool succeeded = merge->is_saved && node_reload_renewals(merge->node, &merge->error);
    if (succeeded)
        renewal_updates_clear(&merge->pending);
    else
        log_rate_limited("renewals", "cannot apply another node's renewals: %s", merge->error.text);
    merge->on_done(merge, succeeded);
}

void renewal_merge_begin(struct renewal_merge *merge, uv_loop_t *loop) {
    merge->trusted = merge->node->config->authorities;
    merge->work.data = merge;
    uv_queue_work(loop, &merge->work, save_renewals, apply_renewals);
}

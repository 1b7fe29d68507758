/* Saves renewals from elsewhere to this node's files, on a thread of libuv's pool, and then applies them. */
#ifndef THRONG_SERVER_ADMIN_RENEWAL_MERGE_H
#define THRONG_SERVER_ADMIN_RENEWAL_MERGE_H

#include "server/credentials/renewal_updates.h"
#include "server/node/node.h"

enum { RENEWAL_MERGE_RETRY_MS = 10000 };

/* Set the first two fields and zero the rest. Main thread only; do not access `pending` during a merge. */
struct renewal_merge {
    struct node *node;
    /* On success `pending` is empty. A failure has been logged; retry after RENEWAL_MERGE_RETRY_MS. */
    void (*on_done)(struct renewal_merge *merge, bool succeeded);
    struct renewal_updates pending;
    atomic_bool is_stopping; /* once this is set, on_done is not called */
    uv_work_t work;
    struct authorities trusted;
    bool is_saved;
    struct error error;
};

/* Starts merging `pending`. `merge` must not move until on_done is called or the loop has run to completion. */
void renewal_merge_begin(struct renewal_merge *merge, uv_loop_t *loop);

#endif

/* Applies and saves the revocations received from other nodes and from the store. Merging a long list takes seconds, so
 * it runs on libuv's thread pool. */
#ifndef THRONG_SERVER_NODE_NODE_UPDATES_H
#define THRONG_SERVER_NODE_NODE_UPDATES_H

#include <uv.h>

#include "server/config/revocations.h"

struct node;

struct node_updates {
    uv_timer_t timer;
    uint64_t save_retry_at_ms;
    bool is_work_queued;
    struct revocation_batch from_store; /* fetched, and not yet applied */

    /* The fields below are valid while `is_work_queued`. */
    bool is_saving;
    uv_work_t work;
    struct revocation_batch batch;
    struct revocations *base_list, *merged_list;
    struct error error;
};

/* Starts polling the cluster for revocations on `loop`. */
void node_updates_start(struct node *node, uv_loop_t *loop);

/* Stops polling and saves any unsaved revocations. The event loop must then run to completion. */
void node_updates_stop(struct node *node);

/* Returns whether no revocations are being applied or saved, and none from the store are waiting. */
bool node_updates_are_idle(const struct node *node);

#endif

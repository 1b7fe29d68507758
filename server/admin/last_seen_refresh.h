/* Records each connected client's last-seen time once an hour. A handshake records it too, but a session may last days
 * without one. Main thread only. */
#ifndef THRONG_SERVER_ADMIN_LAST_SEEN_REFRESH_H
#define THRONG_SERVER_ADMIN_LAST_SEEN_REFRESH_H

#include "server/node/node.h"

struct last_seen_refresh {
    struct node *node; /* NULL unless started */
    uv_timer_t timer;
    uint64_t cursor;
};

/* Starts the timer, unless events.last_seen is off. `*refresh` must be zeroed, and must not move until the loop has run
 * after last_seen_refresh_stop. */
void last_seen_refresh_start(struct last_seen_refresh *refresh, uv_loop_t *loop, struct node *node);

/* Stops the timer. Does nothing unless `refresh` was started. */
void last_seen_refresh_stop(struct last_seen_refresh *refresh);

#endif

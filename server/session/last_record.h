/* The time of each link's last record. It is stored in bits that every link already has, so it costs no memory. */
#ifndef THRONG_SERVER_SESSION_LAST_RECORD_H
#define THRONG_SERVER_SESSION_LAST_RECORD_H

#include "server/session/session.h"

/* Returns the milliseconds since the last valid record of `link`, to within 2 * LINK_TICK_MS. */
uint64_t link_get_idle_ms(const struct sessions *sessions, const struct link *link);

/* Sets `link->asleep`, and stores the wall-clock time of the last record in `link->last_received_tick` and
 * `link->send_credit`. Code that clears `link->asleep` must reset both fields. */
void link_set_asleep(const struct sessions *sessions, struct link *link);

/* Records whether the worker has been suspended since the last call. The sweep calls it at every tick. */
void sessions_detect_suspension(struct sessions *sessions);

#endif

/* Evicts clients that tie up memory: those that have stalled, and heavy users while new clients are being refused.
 * Called by the sweep. The registry lock must not be held. */
#ifndef THRONG_SERVER_SESSION_EVICT_H
#define THRONG_SERVER_SESSION_EVICT_H

#include "server/session/session.h"

/* Aborts the TCP link `link`, which may already be closing, if it has stalled, if backlog_should_evict selects it, or
 * if it is still draining under a credential that is no longer allowed. Returns whether it was aborted. */
bool evict_tcp_link(struct sessions *sessions, struct link *link);

/* Checks the allocated slot `index` of `sessions->transient_states`. If its held records have stalled, or
 * backlog_should_evict selects the link, closes the session (TCP) or drops the records (UDP). Returns whether the
 * session was closed. */
bool evict_held_records(struct sessions *sessions, uint32_t index);

#endif

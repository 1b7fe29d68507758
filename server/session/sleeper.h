/* A sleeper is a UDP client that sends no keepalives. It counts as awake for relay.awake_time after each valid record.
 * While it is asleep, it is sent nothing and has no held records, and most passes of the sweep skip it. */
#ifndef THRONG_SERVER_SESSION_SLEEPER_H
#define THRONG_SERVER_SESSION_SLEEPER_H

#include "server/session/session.h"

/* Marks the confirmed, awake sleeper at `link_index` as asleep and drops its held records, if it has been idle for
 * relay.awake_time. Returns whether it did. Called by the sweep. The registry lock must not be held. */
bool sleeper_mark_asleep_if_idle(struct sessions *sessions, uint32_t link_index);

/* Marks the link at `link_index`, which must be asleep, as awake. Call when a valid record arrives and when its session
 * ends. */
void sleeper_mark_awake(struct sessions *sessions, uint32_t link_index);

/* Reauthorizes a sleeper before its first record after waking is processed. Closes the session and returns false if it
 * is no longer allowed. Otherwise sends any pending renewed profile and rekey request. The registry lock must not be
 * held. */
bool sleeper_begin_wake(struct sessions *sessions, const struct session_ref *ref);

/* Returns the first link index at or after `start_index` that is not set in the asleep bitmap, or TABLE_NONE. */
uint32_t sleepers_find_next_awake_link(const struct sessions *sessions, uint32_t start_index);

#endif

/* Applies renewed credentials to open sessions: updates a link's rights and sends the renewed profile to its client.
 * The registry lock must not be held when calling these functions. */
#ifndef THRONG_SERVER_SESSION_RENEWAL_H
#define THRONG_SERVER_SESSION_RENEWAL_H

#include "server/session/session.h"

/* Returns whether a renewal may exist for `identity`. This is a cheap check that reads no file. */
bool renewal_may_be_pending(const struct sessions *sessions, struct identity identity);

/* If the credential of `identity` has been renewed, verifies the renewal's signature and updates `*identity` to it.
 * Returns whether it did. If out of memory, sets `identity->expires_s` to 0 so that the session is closed. */
bool renewal_apply(struct sessions *sessions, struct identity *identity);

/* Sends the renewed profile if the link's policy has `profile_pending`. Does nothing for a gateway port or a link that
 * is asleep. */
void renewal_send_profile(struct sessions *sessions, const struct session_ref *ref);

/* An incremental pass over a worker's links that applies changed renewals. Zero-initialize it. */
struct renewal_scan {
    bool running, needs_rescan; /* `needs_rescan`: the renewals changed during this pass */
    uint32_t cursor;
    uint64_t last_step_ms;
};

/* Starts a pass if the config has renewals, or schedules another if one is running. */
void renewal_scan_start(struct sessions *sessions, struct renewal_scan *scan);

/* Continues the pass. Call it frequently: it limits its own rate, because each renewed client then performs a
 * handshake. */
void renewal_scan_advance(struct sessions *sessions, struct renewal_scan *scan);

#endif

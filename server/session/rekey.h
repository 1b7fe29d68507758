/* Rekeying: replaces a session's key without losing or reordering records. The wire protocol calls this a renewal. The
 * registry lock must not be held when calling these functions. */
#ifndef THRONG_SERVER_SESSION_REKEY_H
#define THRONG_SERVER_SESSION_REKEY_H

#include "server/session/transient_state.h"

/* Generates the session's next key, which replaces any secondary key, and fills in `grant`. Returns the transient state
 * that holds the key, or NULL if out of memory. */
struct transient_state *rekey_offer_key(struct sessions *sessions, const struct session_ref *ref, struct grant *grant);

/* Starts a rekey, unless a key has already been offered. A gateway port is queued for an offer; any other client is
 * sent Renew, which requests a handshake. */
void rekey_request(struct sessions *sessions, const struct session_ref *ref);

/* Offers keys to the next queued ports of the gateway `tcp_link`. limits.queue bounds the number of outstanding
 * offers. */
void rekey_offer_queued_ports(struct sessions *sessions, struct link *tcp_link);

/* Handles the client's Switch to the offered session id `id`. Closes the session if `id` was not offered, or if the
 * offered identity is no longer allowed. */
void rekey_handle_switch(struct sessions *sessions, const struct session_ref *ref, uint32_t id);

/* Processes a bounded number of the sessions queued by session_mark_due: closes replaced ones and starts a rekey for
 * the others. */
void sessions_process_due(struct sessions *sessions);

#endif

/* Responds to one HELLO with a pending session, a new key for a live session, or a refusal. The registry lock must not
 * be held. */
#ifndef THRONG_SERVER_HANDSHAKE_ADMIT_H
#define THRONG_SERVER_HANDSHAKE_ADMIT_H

#include "server/handshake/handshakes.h"

void admit_handle_hello(struct router *router, const struct queued_hello *request);

/* If `request` duplicates the HELLO of a pending handshake, retransmits the cached response and returns true. An
 * unconfirmed TCP link is then ended. */
bool admit_resend_response(struct sessions *sessions, const struct queued_hello *request);

/* Sends a COOKIE frame instead of processing the UDP `request`. The client must retransmit its HELLO with the
 * cookie. */
void admit_send_cookie(struct sessions *sessions, const struct queued_hello *request);

/* Refuses `request` with an unsealed REJECT frame, which requires no public-key operation. */
void admit_reject(struct sessions *sessions, const struct queued_hello *request, Wire__Reason reason);

/* Returns whether the session id in the header of `request` identifies a link's own live session, on the TCP link or
 * UDP address that sent the request. Sets `*ref` if so. */
bool admit_find_rekey_session(const struct sessions *sessions, const struct queued_hello *request,
                              struct session_ref *ref);

#endif

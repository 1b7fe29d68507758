/* Authenticates a HELLO and negotiates the session's parameters. These functions create and change no session or
 * link. */
#ifndef THRONG_SERVER_HANDSHAKE_AUTHENTICATE_H
#define THRONG_SERVER_HANDSHAKE_AUTHENTICATE_H

#include "server/handshake/handshakes.h"
#include "server/identity/tickets.h"

/* The state of one handshake, from HELLO to WELCOME. Contains secrets: the owner must wipe it. */
struct admission {
    const struct queued_hello *request;
    bool is_resumption;
    struct noise noise;           /* for a full handshake */
    struct ticket_content ticket; /* for a resumption */
    const uint8_t *relay_key;     /* the relay public key of this or the original full handshake */
    struct hello hello;
    struct credential credential;
    bool authenticated; /* the credential is authentic and its holder created the request */
    bool renewed;       /* `credential` has been replaced by its renewal */
    struct welcome welcome;
    struct session_ref ref;
    size_t response_size;
    uint8_t response[FRAME_MAX_UNSEALED_BYTES];
};

/* Decrypts `admission->request` with Noise or with its ticket. Returns false on failure, in which case no sealed
 * response is possible. */
bool admission_read_hello(const struct config_snapshot *config, struct admission *admission);

/* Seals `admission->welcome` into `admission->response`, as a grant if `granted` and otherwise as a refusal. It may be
 * called again with a refusal only if the grant was never sent. Issues the ticket for a full handshake's grant, if
 * tickets were negotiated. Returns false if the client's public keys are invalid. */
bool admission_write_welcome(const struct config_snapshot *config, struct admission *admission, bool granted);

/* Sets `admission->welcome.refusal` to `reason`. Always returns false. */

bool admission_refuse(struct admission *admission, Wire__Reason reason);

/* Sets `admission->credential` if the presented credential is signed by a trusted authority, unexpired, not revoked,
 * and bound to the key that ran the handshake. A renewal replaces the presented credential. A ticket substitutes only
 * for the signature and key checks. Returns false and sets the refusal on failure. */
bool admission_authenticate(const struct config_snapshot *config, struct admission *admission);

/* Sets the suite and limits in `admission->welcome`. `default_suite` applies if the HELLO names no suite; 0 selects the
 * relay's default. Returns false and sets the refusal if the suite is not allowed. */
bool admission_negotiate(const struct sessions *sessions, struct admission *admission, unsigned default_suite);

#endif

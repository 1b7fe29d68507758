/* Issues and opens resumption tickets, under keys that all threads of a node share. The relay stores no per-ticket
 * state. These functions are thread-safe, except for tickets_init and tickets_destroy.
 *
 *     chain (4) | day (2) | nonce (24) | sealed: authority (4), relay key (4), the credential's body | tag (16)
 *
 * The ticket's secret is derived from the day's key and the ticket's header, so the ticket does not contain it. */
#ifndef THRONG_SERVER_IDENTITY_TICKETS_H
#define THRONG_SERVER_IDENTITY_TICKETS_H

#include <pthread.h>
#include <stdatomic.h>

#include "proto/handshake/handshake.h"
#include "server/identity/ticket_keys.h"

enum { TICKET_KEY_ID_BYTES = 4 }; /* a key id is a prefix of the public key */

struct tickets {
    pthread_mutex_t lock;
    struct ticket_keys keys;  /* empty while tickets are disabled */
    _Atomic uint64_t epoch;   /* never 0; each rotation changes it, which ends sessions resumed before */
    _Atomic uint32_t version; /* incremented at each change to `keys` */
    bool enabled;
};

/* The data recovered from a ticket, apart from its credential. Contains a secret: the owner must wipe it. */
struct ticket_content {
    uint8_t secret[KEY_BYTES];
    uint8_t authority[TICKET_KEY_ID_BYTES], relay_key[TICKET_KEY_ID_BYTES];
    uint64_t epoch; /* `tickets.epoch` when the ticket was opened */
};

/* Initializes `tickets` in the disabled state. */
void tickets_init(struct tickets *tickets);
void tickets_destroy(struct tickets *tickets);

/* Enables or disables tickets. Enabling merges in `saved`, which may be NULL. Disabling erases the keys. */
void tickets_set_enabled(struct tickets *tickets, bool enabled, const struct ticket_keys *saved, uint64_t now_us);

/* Applies ticket_keys_merge, or ticket_keys_advance if `other` is NULL. Does nothing while tickets are disabled. */
void tickets_merge(struct tickets *tickets, const struct ticket_keys *other, uint64_t now_us);

/* Copies the current keys to `keys`, which the caller must wipe. Returns the version of the copy. */
uint32_t tickets_copy_keys(struct tickets *tickets, struct ticket_keys *keys);

/* Issues `ticket` for `credential`, which the caller must have verified, and the relay public key `relay_key`. Sets
 * `ticket->length` to 0 if tickets are disabled or the ticket would exceed TICKET_MAX_BYTES. */
void tickets_issue(struct tickets *tickets, const struct signed_credential *credential, const uint8_t *relay_key,
                   uint64_t now_us, struct ticket *ticket);

/* Authenticates and decrypts `ticket` into `content` and `credential`. Returns false if it is invalid or expired. Does
 * not check the credential's expiry or revocation, and leaves its authority unset. */
MUST_USE bool tickets_open(struct tickets *tickets, const uint8_t *ticket, size_t length, uint64_t now_us,
                           struct ticket_content *content, struct credential *credential);

#endif

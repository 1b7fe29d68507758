/* A buffer of renewals received from other nodes and not yet saved to this node's files. */
#ifndef THRONG_SERVER_CREDENTIALS_RENEWAL_UPDATES_H
#define THRONG_SERVER_CREDENTIALS_RENEWAL_UPDATES_H

#include <stdatomic.h>

#include "server/credentials/renewals.h"

enum { RENEWAL_UPDATES_MAX_BYTES = 32 << 20 };

/* Zero-initialize it. */
struct renewal_updates {
    uint8_t *bytes;
    size_t length, count;
    struct signed_authorities authorities;
};

/* Appends those of the concatenated renewals in `bytes` that `loaded` lacks. Returns false, adding none, if the buffer
 * is full or cannot be allocated. */
bool renewal_updates_add(struct renewal_updates *updates, const struct renewals *loaded, const uint8_t *bytes,
                         size_t length);

/* Frees the buffer and leaves `updates` empty. */
void renewal_updates_clear(struct renewal_updates *updates);

/* Merges `updates` into the renewals file in `directory`. Then, as a best effort, imports those that `trusted` signed
 * into the credential database, unless it is locked, until `*stop` is set. Slow; any thread. */
bool renewal_updates_save(const struct renewal_updates *updates, const char *directory,
                          const struct authorities *trusted, const atomic_bool *stop, struct error *error);

#endif

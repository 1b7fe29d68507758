/* The state that a client persists between runs, and its text file format. */
#ifndef THRONG_CLIENT_LIB_PROFILE_STATE_FILE_H
#define THRONG_CLIENT_LIB_PROFILE_STATE_FILE_H

#include "proto/handshake/handshake.h"
#include "proto/identity/profile.h"

/* Contains secrets, so its owner must wipe it. */
struct saved_state {
    uint8_t credential_hash[KEY_BYTES]; /* of the credential in the original profile file */
    struct ticket ticket;
    struct profile renewed; /* without the secret key; absent if relay_count is 0 */
};

/* Initializes an empty `state` for `profile`. */
void state_file_init(const struct profile *profile, struct saved_state *state);

/* Loads `path` into `state`, which state_file_init has initialized. `state` stays empty if the file is empty or belongs
 * to another profile. A corrupt value discards only the ticket or profile that contains it. A file of another type or a
 * later format is an error, so that it is not overwritten. */
bool state_file_read(const char *path, struct saved_state *state, struct error *error);

/* Atomically replaces `path` with `state`, with mode 0600. A crash leaves either the old file or the new one. */
bool state_file_write(const char *path, const struct saved_state *state, struct error *error);

#endif

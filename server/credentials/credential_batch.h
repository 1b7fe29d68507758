/* The request of STORE_CREDENTIALS, which adds signed credentials to the credential directory:
 *
 *     flags u8 | expected_checkpoint u64 | checkpoint u64 | any number of: source u8 | length u16 | SignedCredential
 *
 * A checkpoint identifies one state of one node's credential database; the store records it once it has all of that
 * state. Unless expected_checkpoint is 0 or is recorded, the request changes nothing and its status is STORE_MISSING.
 * Otherwise `checkpoint`, unless it is 0, replaces expected_checkpoint. The response is empty. */
#ifndef THRONG_SERVER_CREDENTIALS_CREDENTIAL_BATCH_H
#define THRONG_SERVER_CREDENTIALS_CREDENTIAL_BATCH_H

#include "common/bytes.h"
#include "proto/identity/credential.h"

enum {
    CREDENTIAL_BATCH_EXPECTED_OFFSET = 1,
    CREDENTIAL_BATCH_CHECKPOINT_OFFSET = 9,
    CREDENTIAL_BATCH_HEADER_BYTES = 17,
    CREDENTIAL_ENTRY_HEADER_BYTES = 3,
    CREDENTIAL_ENTRY_MAX_BYTES = CREDENTIAL_ENTRY_HEADER_BYTES + CREDENTIAL_MAX_BYTES,
};

enum {
    CREDENTIAL_BATCH_FROM_CREDENTIAL_DB = 0x01, /* sent periodically by a node's main thread, and not for a handshake */
    CREDENTIAL_BATCH_INCOMPLETE = 0x02,         /* that node has more to send */
};

/* These values are part of the format between nodes; do not renumber them. */
enum credential_source {
    CREDENTIAL_SEEN,         /* in a handshake or a renewal; the entry's registered flag is unchanged */
    CREDENTIAL_REGISTERED,   /* a credential database lists the name */
    CREDENTIAL_UNREGISTERED, /* the name was removed from a credential database */
};

/* Writes one entry, of CREDENTIAL_ENTRY_HEADER_BYTES + length bytes, at `output`. Returns its size. */
static inline size_t credential_batch_write_entry(uint8_t *output, enum credential_source source,
                                                  const void *credential, size_t length) {
    output[0] = (uint8_t)source;
    store_be16(output + 1, (uint16_t)length);
    memcpy(output + CREDENTIAL_ENTRY_HEADER_BYTES, credential, length);
    return CREDENTIAL_ENTRY_HEADER_BYTES + length;
}

#endif

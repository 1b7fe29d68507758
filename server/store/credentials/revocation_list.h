/* STORE_REVOCATIONS: the copy of the revocation list that a store in PostgreSQL holds, for nodes that were down.
 *
 *     request:  operation u8 | cursor, 16 bytes | entries to add
 *     response: digest u64 | 1 if rows remain u8 | cursor, 16 bytes | entries fetched
 *     entry:    until_us u64 | group's length u8 | name's length u8 | group | name
 *
 * The digest is that of the store's whole list, as revocations_get_digest computes it. A cursor starts as zeros. */
#ifndef THRONG_SERVER_STORE_CREDENTIALS_REVOCATION_LIST_H
#define THRONG_SERVER_STORE_CREDENTIALS_REVOCATION_LIST_H

#include "proto/wire/store.h"
#include "server/config/revocations.h"

/* The values are part of the cluster protocol. */
enum revocation_operation {
    REVOCATIONS_ADD,   /* adds the request's entries, if any */
    REVOCATIONS_FETCH, /* returns entries from the cursor on */
    REVOCATIONS_CLEAR, /* removes some entries; send it again while rows remain */
};

enum {
    REVOCATION_CURSOR_BYTES = 16,
    REVOCATION_REQUEST_HEADER_BYTES = 1 + REVOCATION_CURSOR_BYTES,
    REVOCATION_RESPONSE_HAS_MORE_OFFSET = 8,
    REVOCATION_RESPONSE_CURSOR_OFFSET = 9,
    REVOCATION_RESPONSE_HEADER_BYTES = REVOCATION_RESPONSE_CURSOR_OFFSET + REVOCATION_CURSOR_BYTES,
    REVOCATION_ENTRY_HEADER_BYTES = 10,
    REVOCATION_ENTRY_MAX_BYTES = REVOCATION_ENTRY_HEADER_BYTES + 2 * NAME_BYTES,
    REVOCATION_MESSAGE_MAX_BYTES = 32000,
};

/* Writes `revocation` as an entry of at most REVOCATION_ENTRY_MAX_BYTES at `output`, and returns its size. */
size_t revocation_entry_encode(const struct revocation *revocation, uint8_t *output);

/* Decodes the first entry of *entries, and removes it from that span. Returns false if there is no valid one. */
bool revocation_entry_decode(struct byte_span *entries, struct revocation *revocation);

#endif

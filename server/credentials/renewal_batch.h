/* The format in which a node exchanges renewals with the store, and so with the other nodes:
 *
 *     sequence u64 | digest u64 | length u16 | signed authorities | complete renewals, laid out as in renewal_file.h
 *
 * The store assigns a sequence number to each renewal that it accepts. A request has the renewals that the node
 * uploads, and the sequence number after which it requests others. The response has as many of those as fit, the last
 * sequence number that it covers, and the store's digest. */
#ifndef THRONG_SERVER_CREDENTIALS_RENEWAL_BATCH_H
#define THRONG_SERVER_CREDENTIALS_RENEWAL_BATCH_H

#include "common/prng.h"
#include "server/credentials/renewal_file.h"

enum { RENEWAL_BATCH_HEADER_BYTES = 18, RENEWAL_BATCH_MAX_BYTES = 32000 };

struct renewal_batch_header {
    uint64_t sequence, digest;
    struct signed_authorities authorities;
};

/* Writes `header` to `bytes` and returns its length. */
size_t renewal_batch_write_header(const struct renewal_batch_header *header, uint8_t *bytes);

/* Parses `*header` from `bytes` and returns its length. Returns 0, with `*header` zeroed, if it is malformed. */
size_t renewal_batch_read_header(const uint8_t *bytes, size_t length, struct renewal_batch_header *header);

/* Returns one renewal's digest. The digest of a set of renewals is the sum of theirs. */
static inline uint64_t renewal_get_digest(uint64_t name, uint64_t renewed_us) {
    return prng_mix(prng_mix(name) + renewed_us);
}

#endif

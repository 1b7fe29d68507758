/* A running relay's snapshot of the renewals file, with an in-memory index of 24 bytes per renewal. Load, retain and
 * release it on one thread; the other functions may run on any. */
#ifndef THRONG_SERVER_CREDENTIALS_RENEWALS_H
#define THRONG_SERVER_CREDENTIALS_RENEWALS_H

#include "server/credentials/renewal_file.h"

/* Reference-counted. Every function treats NULL as the empty set. */
struct renewals;

/* Sets `*renewals` to a reference to the file's snapshot, or NULL if there is no file. If the file is unchanged since
 * `loaded` was read, that is a new reference to `loaded`. */
bool renewals_load(const char *directory, struct renewals *loaded, struct renewals **renewals, struct error *error);

/* Adds a reference to `renewals` and returns it. */
struct renewals *renewals_retain(struct renewals *renewals);

/* Releases one reference, and frees the snapshot with the last. */
void renewals_release(struct renewals *renewals);

/* Returns the number of renewals. */
size_t renewals_get_count(const struct renewals *renewals);

/* Returns the signed authority list in the file's header, borrowed from `renewals`. */
const struct signed_authorities *renewals_get_authorities(const struct renewals *renewals);

/* Returns the sum of renewal_get_digest over all renewals. */
uint64_t renewals_get_digest(const struct renewals *renewals);

/* Returns the highest renewed_us, or 0. */
uint64_t renewals_get_latest_us(const struct renewals *renewals);

/* Returns whether there is a renewal of the name_hash `name` signed at `renewed_us`. */
bool renewals_contain(const struct renewals *renewals, uint64_t name, uint64_t renewed_us);

/* Copies to `bytes` the renewals signed after `after_us`, from `*index` on, while they fit in `capacity`. Advances
 * `*index` and returns the number of bytes. */
size_t renewals_copy(const struct renewals *renewals, uint64_t after_us, size_t *index, uint8_t *bytes,
                     size_t capacity);

/* Identifies the credential that a client presented. */
struct renewal_query {
    uint64_t name;
    uint64_t issued_us, renewed_us;
    const uint8_t *public_key; /* NULL for a session, which does not store it; issued_us then identifies the key */
};

/* Returns whether renewals_find could find a renewal for `query`. Uses only the index. */
bool renewals_may_replace(const struct renewals *renewals, const struct renewal_query *query);

enum renewal_lookup_result { RENEWAL_NONE, RENEWAL_FOUND, RENEWAL_UNREADABLE };

/* Reads the renewal that supersedes the credential in `query`, and decodes it into `credential` without verifying its
 * signature. */
enum renewal_lookup_result renewals_find(const struct renewals *renewals, const struct renewal_query *query,
                                         struct renewal *renewal, struct credential *credential);

/* Returns the manifest's version of the file: 1 more than its latest renewed_us, or 0 if `renewals` is nullptr. */
static inline uint64_t renewals_get_version(const struct renewals *renewals) {
    return renewals != nullptr ? 1 + renewals_get_latest_us(renewals) : 0;
}

#endif

/* The timed workload: a cache-resident batch of records, each under a key picked at random from a table. */
#ifndef THRONG_LOADTEST_RESEARCH_CIPHERS_WORKLOAD_H
#define THRONG_LOADTEST_RESEARCH_CIPHERS_WORKLOAD_H

#include "common/prng.h"
#include "crypto/suite.h"
#include "loadtest/research/ciphers/reference_libraries.h"

enum { WORKLOAD_RECORDS = 128, KEYRING_DISTINCT_KEYS = 8 };

/* A table of keys in a suite's stored format. Each key has its own memory, but the values repeat with period
 * KEYRING_DISTINCT_KEYS, so that a record sealed once can be opened with keys from across the table. No cipher's speed
 * depends on a key's value. */
struct keyring {
    const struct suite *suite;
    size_t count;
    uint8_t *keys, *key_groups;
};

/* Creates a keyring of `count` keys, at least KEYRING_DISTINCT_KEYS. Exits if allocation fails. */
struct keyring keyring_new(const struct suite *suite, size_t count);
void keyring_free(struct keyring *keyring);

struct cipher_workload {
    /* The caller sets the fields from `keyring` to `prng`. */
    const struct keyring *keyring; /* with `library`, it must store raw 32-byte keys */
    const struct kernel *kernel;
    const struct reference_library *library; /* NULL to use the keyring's suite on `kernel` */
    size_t size;
    struct prng *prng;

    size_t stride;
    uint8_t *plaintext, *sealed, *opened;
    bool failed;
};

/* Allocates the buffers of `workload` and seals the batch once. */
void workload_init(struct cipher_workload *workload);

/* Opens the batch once and frees the buffers. Returns whether every call succeeded and the plaintext matches. */
bool workload_finish(struct cipher_workload *workload);

/* Stopwatch callback: seals one batch of `context`, a struct cipher_workload. */
void workload_seal(void *context);

/* Stopwatch callback: opens one batch of `context`. Suites open in place, so their time includes copying each
 * record. */
void workload_open(void *context);

#endif

/* A common seal and open interface to a mode, a suite or an elastic cipher, under one key. */
#ifndef THRONG_LOADTEST_RESEARCH_MODES_TESTED_CIPHER_H
#define THRONG_LOADTEST_RESEARCH_MODES_TESTED_CIPHER_H

#include "crypto/study/elastic_modes.h"
#include "crypto/study/modes.h"
#include "crypto/suite.h"

enum cipher_family { FAMILY_UNAUTHENTICATED_MODE, FAMILY_AEAD_MODE, FAMILY_SUITE, FAMILY_ELASTIC, FAMILY_COUNT };

enum { TESTED_SUITE_COUNT = SUITE_NONE - 1, TESTED_CIPHER_COUNT = MODE_COUNT + TESTED_SUITE_COUNT + BASE_CIPHER_COUNT };

/* A plaintext of `size` bytes and buffers for its sealed and opened forms, shared by all ciphers. */
struct cipher_buffers {
    size_t size;
    uint8_t *plaintext, *sealed, *opened;
};

/* Allocates buffers with a pseudorandom plaintext of `size` bytes. Exits if allocation fails. */
struct cipher_buffers cipher_buffers_new(size_t size);
void cipher_buffers_free(struct cipher_buffers *buffers);

struct tested_cipher {
    char name[24];
    enum cipher_family family;
    const struct cipher_buffers *buffers; /* set by the caller */
    bool failed;

    struct mode_key mode;
    struct mode_metadata envelope;
    const struct suite *suite;
    const struct kernel *kernel;
    uint8_t stored_key[SUITE_MAX_STORED_BYTES], key_group[SUITE_SHARED_STORED_BYTES];
    struct elastic_keyring keyring;
};

/* Initialises `tested` as cipher number `index`; the first MODE_COUNT are the modes, in order. Call tested_cipher_clear
 * afterwards, even after a failure. */
MUST_USE bool tested_cipher_init(struct tested_cipher *tested, size_t index, struct error *error);

/* Releases the resources of `tested`. */
void tested_cipher_clear(struct tested_cipher *tested);

/* Stopwatch callback: seals the plaintext with `context`, a struct tested_cipher. */
void tested_cipher_seal(void *context);

/* Stopwatch callback: opens the sealed buffer, which the same cipher must have written last. */
void tested_cipher_open(void *context);

/* Returns whether every call succeeded and the opened buffer equals the plaintext. Zeroes the opened data. */
bool tested_cipher_check_round_trip(const struct tested_cipher *tested);

#endif

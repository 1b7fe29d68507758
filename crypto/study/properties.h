/* Measures the properties of a cipher mode by experiment. Keys and messages are seeded, so the results are
 * reproducible. */
#ifndef THRONG_CRYPTO_STUDY_PROPERTIES_H
#define THRONG_CRYPTO_STUDY_PROPERTIES_H

#include "crypto/study/modes.h"

enum { PROPERTIES_BLOCKS = 8, PROPERTIES_FLIPPED_BLOCK = 2 };

enum properties_region {
    PROPERTIES_SAME_BLOCK,
    PROPERTIES_NEXT_BLOCK,
    PROPERTIES_OTHER_BLOCKS,
    PROPERTIES_REGION_COUNT
};

struct mode_properties {
    bool needs_padding;      /* rejects a message of one block plus one byte */
    bool supports_streaming; /* blockwise encryption without a declared length gives the same output */
    bool deterministic;      /* two nonces give the same ciphertext */
    bool leaks_equal_blocks; /* equal plaintext blocks give equal ciphertext blocks */

    /* Nonce reuse: two messages share a nonce and differ in one bit of one block. */
    unsigned equal_block_count; /* number of equal ciphertext blocks */
    bool leaks_xor;             /* within that block, the ciphertexts differ only in that bit */

    /* Error propagation: each bit of one ciphertext block is flipped separately, and tag failures are ignored. */
    bool wipes_output;                            /* libgcrypt wipes the output, so there is nothing to count */
    double bits_changed[PROPERTIES_REGION_COUNT]; /* mean number of plaintext bits changed */

    /* Tamper detection: each bit of the ciphertext, the nonce and the tag is flipped separately. */
    size_t tampered_count, detected_count;
};

/* Runs all experiments on mode `id` and fills `result`. Returns false and sets `error` if libgcrypt fails. */
MUST_USE bool properties_measure(enum mode_id id, struct mode_properties *result, struct error *error);

/* Sets *is_deterministic to whether SIV without a nonce encrypts a message identically twice. Returns false and sets
 * `error` if libgcrypt fails. */
MUST_USE bool properties_measure_siv_determinism(bool *is_deterministic, struct error *error);

#endif

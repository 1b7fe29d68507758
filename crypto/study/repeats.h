/* Measures how many repeated ciphertext blocks ECB and the two elastic modes produce from a plaintext, with AES. */
#ifndef THRONG_CRYPTO_STUDY_REPEATS_H
#define THRONG_CRYPTO_STUDY_REPEATS_H

#include "common/error.h"
#include "crypto/study/base.h"

enum repeats_mode {
    REPEATS_ECB, /* ignores a trailing partial block */
    REPEATS_ELASTIC_ECB,
    REPEATS_ELASTIC_CHAINING, /* carries 8 bytes, and has no IV */
    REPEATS_MODE_COUNT
};

struct repeat_counts {
    size_t blocks, matches; /* a match is a ciphertext block that equals an earlier one */
};

/* Encrypts a copy of `plaintext` in `mode` and fills `counts`. Returns false and sets `error` if `length` is less than
 * one block or allocation fails. */
MUST_USE bool repeats_count_blocks(enum repeats_mode mode, const uint8_t secret[BASE_KEY_BYTES],
                                   const uint8_t *plaintext, size_t length, struct repeat_counts *counts,
                                   struct error *error);

#endif

/* RC4, as the elastic ciphers' key schedule. */
#ifndef THRONG_CRYPTO_STUDY_RC4_H
#define THRONG_CRYPTO_STUDY_RC4_H

#include "crypto/study/base.h"

struct rc4 {
    uint8_t state[256], i, j;
};

/* Keys `rc4` with `secret` and discards the first `drop_bytes` of keystream. */
void rc4_init(struct rc4 *rc4, const uint8_t secret[BASE_KEY_BYTES], size_t drop_bytes);

/* Writes the next `length` keystream bytes to `out`. */
void rc4_generate(struct rc4 *restrict rc4, uint8_t *restrict out, size_t length);

#endif

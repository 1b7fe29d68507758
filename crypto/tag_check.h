/* Tag verification. Its result is the only secret-derived value that code in crypto/ may branch on. */
#ifndef THRONG_CRYPTO_TAG_CHECK_H
#define THRONG_CRYPTO_TAG_CHECK_H

#include <sodium.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Declassifies `count` tag comparison `results`. It is a no-op that every result passes through before use, so that the
 * constant-time test can wrap it at link time and check the shipped object code. */
void tag_declassify_results(bool *results, size_t count);

/* Compares the `computed` and `received` tags in constant time. Returns true if they match; otherwise zeroes
 * `plaintext`. */
static inline bool tag_verify(const uint8_t *computed, const uint8_t *received, size_t tag_bytes, uint8_t *plaintext,
                              size_t plaintext_bytes) {
    bool valid = sodium_memcmp(computed, received, tag_bytes) == 0;
    tag_declassify_results(&valid, 1);
    if (!valid && plaintext_bytes > 0)
        sodium_memzero(plaintext, plaintext_bytes);
    return valid;
}

#endif

/* The fixed-length base ciphers from which elastic ciphers are built, each divided into cycles, with 128-bit keys.
 *
 * Everything in this directory is for study and must not protect traffic. It indexes tables by secrets, authenticates
 * nothing, and does not wipe keys, because it only receives test keys. */
#ifndef THRONG_CRYPTO_STUDY_BASE_H
#define THRONG_CRYPTO_STUDY_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/bytes.h"

enum {
    BASE_KEY_BYTES = 16,
    BASE_MAX_BLOCK_BYTES = 16,
    BASE_MAX_CYCLES = 10,
    BASE_MAX_CYCLE_KEY_BYTES = 176, /* Camellia and RC6 need the most */
};

/* Up to 128 bits, left-aligned. Unused low bits are zero. */
typedef unsigned __int128 bits128;

/* Runs cycle `index` (from 0) of `count` on `block`. `keys` points to the key bytes of all cycles. */
typedef bits128 base_cycle_fn(bits128 block, const uint8_t *keys, unsigned index, unsigned count);

struct base_key;

struct base_cipher {
    const char *name;
    unsigned block_bits, cycles;
    base_cycle_fn *encrypt_cycle, *decrypt_cycle;
    size_t (*get_cycle_key_bytes)(unsigned count);
    void (*expand_key)(struct base_key *key, const uint8_t secret[BASE_KEY_BYTES]); /* the cipher's own key schedule */

    /* Per-cipher parameters of the elastic construction. */
    unsigned rotation_bits;  /* the unit of the key-dependent permutations */
    unsigned swap_parts;     /* 2 if swaps alternate between the two halves, otherwise 1 */
    unsigned swap_step_bits; /* how far the swap position advances within a part */
};

/* base_aes implements a round with T-table lookups. base_aes_bytewise is the same cipher, with each step separate. */
extern const struct base_cipher base_aes, base_aes_bytewise, base_camellia, base_misty1, base_rc6;

/* The four distinct ciphers; excludes base_aes_bytewise. */
enum { BASE_CIPHER_COUNT = 4 };
extern const struct base_cipher *const base_ciphers[BASE_CIPHER_COUNT];

struct base_key {
    const struct base_cipher *cipher;
    bits128 whitening[BASE_MAX_CYCLES + 1]; /* before the first cycle and after each; zero where the cipher has none */
    uint8_t cycle_keys[BASE_MAX_CYCLE_KEY_BYTES];
};

/* Expands `secret` into `key` with the standard key schedule of `cipher`. */
void base_set_key(struct base_key *key, const struct base_cipher *cipher, const uint8_t secret[BASE_KEY_BYTES]);

/* Encrypts one block with the unmodified cipher. `in` may equal `out`. */
void base_encrypt(const struct base_key *key, const uint8_t *in, uint8_t *out);

/* Decrypts one block with the unmodified cipher. `in` may equal `out`. */
void base_decrypt(const struct base_key *key, const uint8_t *in, uint8_t *out);

static inline size_t base_get_block_bytes(const struct base_cipher *cipher) {
    return cipher->block_bits / 8;
}

static inline bits128 bits_join(uint64_t high, uint64_t low) {
    return (bits128)high << 64 | low;
}

static inline uint64_t bits_get_high(bits128 bits) {
    return (uint64_t)(bits >> 64);
}

static inline bits128 bits_load(const uint8_t bytes[16]) {
    return bits_join(load_be64(bytes), load_be64(bytes + 8));
}

static inline void bits_store(uint8_t bytes[16], bits128 bits) {
    store_be64(bytes, bits_get_high(bits));
    store_be64(bytes + 8, (uint64_t)bits);
}

/* Returns a mask of the `count` most significant bits. */
static inline bits128 bits_make_mask(unsigned count) {
    return count == 0 ? 0 : ~(bits128)0 << (128 - count);
}

/* Returns 32-bit word `index` of `bits`; word 0 is the most significant. */
static inline uint32_t bits_get_word(bits128 bits, unsigned index) {
    return (uint32_t)(bits >> (96 - 32 * index));
}

static inline bits128 bits_from_words(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return bits_join((uint64_t)a << 32 | b, (uint64_t)c << 32 | d);
}

/* Left rotations by `count` modulo the width. */
static inline uint8_t rotate8(uint8_t value, unsigned count) {
    return (uint8_t)(value << (count & 7) | value >> (-count & 7));
}

static inline uint32_t rotate32(uint32_t value, unsigned count) {
    return value << (count & 31) | value >> (-count & 31);
}

static inline bits128 rotate128(bits128 value, unsigned count) {
    return value << (count & 127) | value >> (-count & 127);
}

#endif

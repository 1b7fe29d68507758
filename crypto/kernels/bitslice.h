/* Bitsliced AES on four blocks at once. It uses only logic operations on 64-bit words, so no branch or address depends
 * on data. */
#ifndef THRONG_CRYPTO_KERNELS_BITSLICE_H
#define THRONG_CRYPTO_KERNELS_BITSLICE_H

#include "crypto/aes.h"

enum { SLICE_BLOCKS = 4, SLICE_PLANES = 8 };

/* Plane b holds bit b of all 64 bytes, at position 16 * row + 4 * column + block. */
struct slice {
    uint64_t plane[SLICE_PLANES];
};

/* Converts `count` blocks, at most four, to bitsliced form. The remaining blocks are zero. */
struct slice slice_load(const uint8_t *blocks, size_t count);

/* Converts the first `count` blocks of `slice` back to bytes. */
void slice_store(struct slice slice, uint8_t *blocks, size_t count);

/* Converts round keys 0 to `rounds` of `schedule` to bitsliced `keys`, replicating each across all four blocks. */
void slice_load_schedule(const uint8_t *schedule, unsigned rounds, struct slice keys[AES256_ROUNDS + 1]);

/* Applies the AES S-box to every byte of `slice`. */
void slice_sub_bytes(struct slice *slice);

/* Applies InvMixColumns to every block of `slice`. */
void slice_inverse_mix_columns(struct slice *slice);

/* Encrypts `slice` in place with `keys` from slice_load_schedule. */
void slice_encrypt(struct slice *slice, const struct slice *keys, unsigned rounds);

/* Decrypts `slice` in place. `keys` are the encryption round keys, from slice_load_schedule. */
void slice_decrypt(struct slice *slice, const struct slice *keys, unsigned rounds);

#endif

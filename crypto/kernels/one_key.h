/* The single-key primitives of a vector kernel; struct kernel documents their contracts. Independent blocks fill the
 * vectors; serial operations broadcast one block to the whole vector. */
#ifndef THRONG_CRYPTO_KERNELS_ONE_KEY_H
#define THRONG_CRYPTO_KERNELS_ONE_KEY_H

#include "crypto/kernels/vec_aes.h"
#include "crypto/kernels/vec_ghash.h"

enum { STRIPE_BLOCKS = VEC_CHAINS * VEC_BLOCKS, STRIPE_BYTES = STRIPE_BLOCKS * AES_BLOCK_BYTES };

/* Returns round key `round`, from `previous` (round - 1) and `earlier_key` (round - `key_blocks`). */
VEC_INLINE vec compute_round_key(vec earlier_key, vec previous, size_t round, size_t key_blocks) {
    vec sums = earlier_key ^ vec_shuffle_words(earlier_key, ZERO_WORD, 0, 1, 2);
    sums ^= vec_shuffle_words(sums, ZERO_WORD, ZERO_WORD, 0, 1);
    return run_expansion_step(vec_shuffle_words(previous, 3, 3, 3, 3), sums, round, key_blocks);
}

VEC_INLINE void expand_sized_key(const uint8_t *key, size_t key_blocks, size_t rounds, uint8_t *schedule) {
    vec keys[AES256_ROUNDS + 1];
    VEC_UNROLL
    for (size_t round = 0; round <= rounds; round++) {
        keys[round] = round < key_blocks
                          ? vec_broadcast(key + round * AES_BLOCK_BYTES)
                          : compute_round_key(keys[round - key_blocks], keys[round - 1], round, key_blocks);
        vec_store_block(schedule + round * AES_BLOCK_BYTES, keys[round]);
    }
}

static void one_key_expand(const uint8_t *key, unsigned rounds, uint8_t *schedule) {
    if (rounds == AES128_ROUNDS)
        expand_sized_key(key, 1, AES128_ROUNDS, schedule);
    else
        expand_sized_key(key, 2, AES256_ROUNDS, schedule);
}

static void one_key_invert(const uint8_t *in, uint8_t *out, size_t blocks) {
    for (size_t i = 0; i < blocks; i++)
        vec_store_block(out + (blocks - 1 - i) * AES_BLOCK_BYTES,
                        vec_inverse_mix_columns(vec_broadcast(in + i * AES_BLOCK_BYTES)));
}

/* Loads one block at a time, because a wide load after the narrow stores that wrote the blocks would stall store
 * forwarding. */
static void one_key_encrypt(const uint8_t *schedule, unsigned rounds,
                            uint8_t blocks[KERNEL_PARALLEL_BLOCKS][AES_BLOCK_BYTES]) {
    vec x[KERNEL_PARALLEL_BLOCKS];
    VEC_UNROLL
    for (size_t i = 0; i < KERNEL_PARALLEL_BLOCKS; i++)
        x[i] = vec_broadcast(blocks[i]);
    cipher_run((struct cipher){.keys = schedule, .rounds = rounds}, x, KERNEL_PARALLEL_BLOCKS);
    VEC_UNROLL
    for (size_t i = 0; i < KERNEL_PARALLEL_BLOCKS; i++)
        vec_store_block(blocks[i], x[i]);
}

static void one_key_cbc_encrypt(const uint8_t *schedule, unsigned rounds, uint8_t *chain, const uint8_t *in,
                                uint8_t *out, size_t blocks) {
    vec x = vec_broadcast(chain);
    for (size_t offset = 0; offset < blocks * AES_BLOCK_BYTES; offset += AES_BLOCK_BYTES) {
        x ^= vec_broadcast(in + offset);
        cipher_run((struct cipher){.keys = schedule, .rounds = rounds}, &x, 1);
        vec_store_block(out + offset, x);
    }
    vec_store_block(chain, x);
}

/* CBC-decrypts STRIPE_BLOCKS blocks. Reads the block before `in` as the chaining value. */
static void decrypt_stripe(const uint8_t *schedule, unsigned rounds, const uint8_t *in, uint8_t *out) {
    vec x[VEC_CHAINS];
    VEC_UNROLL
    for (size_t c = 0; c < VEC_CHAINS; c++)
        x[c] = vec_load(in + c * VEC_BYTES);
    cipher_run((struct cipher){.keys = schedule, .inverse = true, .rounds = rounds}, x, VEC_CHAINS);
    VEC_UNROLL
    for (size_t c = 0; c < VEC_CHAINS; c++)
        x[c] ^= vec_load(in + c * VEC_BYTES - AES_BLOCK_BYTES);
    VEC_UNROLL
    for (size_t c = 0; c < VEC_CHAINS; c++)
        vec_store(out + c * VEC_BYTES, x[c]);
}

/* Decrypts the stripes last to first, so that the ciphertext block before each stripe is intact when `in` equals
 * `out`. */
static void one_key_cbc_decrypt(const uint8_t *schedule, unsigned rounds, const uint8_t *iv, const uint8_t *in,
                                uint8_t *out, size_t blocks) {
    if (blocks == 0)
        return;
    size_t remaining_bytes = blocks * AES_BLOCK_BYTES;
    for (; remaining_bytes > STRIPE_BYTES; remaining_bytes -= STRIPE_BYTES)
        decrypt_stripe(schedule, rounds, in + remaining_bytes - STRIPE_BYTES, out + remaining_bytes - STRIPE_BYTES);

    uint8_t iv_and_stripe[AES_BLOCK_BYTES + STRIPE_BYTES];
    uint8_t *stripe = iv_and_stripe + AES_BLOCK_BYTES;
    memcpy(iv_and_stripe, iv, AES_BLOCK_BYTES);
    for (size_t offset = 0; offset < STRIPE_BYTES; offset += AES_BLOCK_BYTES)
        vec_store_block(stripe + offset, offset < remaining_bytes ? vec_broadcast(in + offset) : (vec){0});
    decrypt_stripe(schedule, rounds, stripe, stripe);
    for (size_t offset = 0; offset < remaining_bytes; offset += AES_BLOCK_BYTES)
        memcpy(out + offset, stripe + offset, AES_BLOCK_BYTES);
}

static vec hash_serially(vec hash, vec key, const uint8_t *in, size_t blocks) {
    struct field_factor h = field_prepare_factor(key);
    for (size_t i = 0; i < blocks; i++)
        hash = field_multiply(hash ^ field_reverse_bytes(vec_broadcast(in + i * AES_BLOCK_BYTES)), h);
    return hash;
}

/* Returns the GHASH of `stripes` stripes, starting from `state`. Horner's rule on each column, with h^STRIPE_BLOCKS,
 * reduces them to one stripe with the same hash. */
static vec hash_stripes(const uint8_t *state, vec key, const uint8_t *in, size_t stripes) {
    vec power = key;
    for (size_t exponent = 1; exponent < STRIPE_BLOCKS; exponent *= 2)
        power = field_multiply(power, field_prepare_factor(power));
    struct field_factor step = field_prepare_factor(power);

    uint8_t stripe[STRIPE_BYTES];
    memcpy(stripe, in, sizeof stripe);
    vec_store_block(stripe, vec_broadcast(in) ^ vec_broadcast(state));
    vec sums[VEC_CHAINS];
    VEC_UNROLL
    for (size_t c = 0; c < VEC_CHAINS; c++)
        sums[c] = field_reverse_bytes(vec_load(stripe + c * VEC_BYTES));
    for (size_t offset = STRIPE_BYTES; offset < stripes * STRIPE_BYTES; offset += STRIPE_BYTES) {
        VEC_UNROLL
        for (size_t c = 0; c < VEC_CHAINS; c++)
            sums[c] = field_multiply(sums[c], step) ^ field_reverse_bytes(vec_load(in + offset + c * VEC_BYTES));
    }
    VEC_UNROLL
    for (size_t c = 0; c < VEC_CHAINS; c++)
        vec_store(stripe + c * VEC_BYTES, field_reverse_bytes(sums[c]));
    return hash_serially((vec){0}, key, stripe, STRIPE_BLOCKS);
}

static void one_key_ghash(const uint8_t *hash_key, uint8_t *state, const uint8_t *in, size_t blocks) {
    enum { MIN_STRIPED_BLOCKS = 32 }; /* below this, computing the key's power costs more than it saves */
    vec key = field_convert_hash_key(vec_broadcast(hash_key));
    size_t stripes = blocks >= MIN_STRIPED_BLOCKS ? blocks / STRIPE_BLOCKS : 0;
    vec hash = stripes > 0 ? hash_stripes(state, key, in, stripes) : field_reverse_bytes(vec_broadcast(state));
    if (blocks > stripes * STRIPE_BLOCKS)
        hash = hash_serially(hash, key, in + stripes * STRIPE_BYTES, blocks - stripes * STRIPE_BLOCKS);
    vec_store_block(state, field_reverse_bytes(hash));
}

#endif

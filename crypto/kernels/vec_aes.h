/* AES and its key expansion on vectors. */
#ifndef THRONG_CRYPTO_KERNELS_VEC_AES_H
#define THRONG_CRYPTO_KERNELS_VEC_AES_H

#include "crypto/kernels/vec.h"

/* Round keys for every lane of every chain, in the schedule order that struct kernel defines. */
struct lane_keys {
    vec round[2 * AES256_ROUNDS][VEC_CHAINS];
};

/* Cipher parameters. After inlining, every field except `keys` is normally a compile-time constant. */
struct cipher {
    const void *keys; /* a struct lane_keys if `per_lane`, otherwise one schedule for all lanes */
    bool per_lane;
    bool inverse;
    size_t rounds;
};

VEC_INLINE vec cipher_get_round_key(struct cipher cipher, size_t index, size_t chain) {
    if (cipher.per_lane)
        return ((const struct lane_keys *)cipher.keys)->round[index][chain % VEC_CHAINS];
    return vec_broadcast((const uint8_t *)cipher.keys + index * AES_BLOCK_BYTES);
}

/* Applies the initial round key to the `count` vectors `x`. Follow it with cipher_run_round or cipher_finish. */
VEC_INLINE void cipher_begin(struct cipher cipher, vec *x, size_t count) {
    VEC_UNROLL
    for (size_t c = 0; c < count; c++)
        x[c] = vec_aes_first(x[c], cipher_get_round_key(cipher, cipher.inverse ? cipher.rounds : 0, c));
}

/* Runs round number `round`, counted from 1, on the `count` vectors `x`. vec_pin keeps the chains interleaved. */
VEC_INLINE void cipher_run_round(struct cipher cipher, size_t round, vec *x, size_t count) {
    size_t key_index = (cipher.inverse ? cipher.rounds : 0) + round;
    VEC_UNROLL
    for (size_t c = 0; c < count; c++)
        x[c] = vec_pin(vec_aes_round(x[c], cipher_get_round_key(cipher, key_index - 1, c),
                                     cipher_get_round_key(cipher, key_index, c), cipher.inverse));
}

/* Runs the rounds from `round` to the last on the `count` vectors `x`. */
VEC_INLINE void cipher_finish(struct cipher cipher, size_t round, vec *x, size_t count) {
    for (; round < cipher.rounds; round++)
        cipher_run_round(cipher, round, x, count);
    size_t previous_index = (cipher.inverse ? cipher.rounds : 0) + cipher.rounds - 1;
    size_t last_index = cipher.inverse ? 0 : cipher.rounds;
    VEC_UNROLL
    for (size_t c = 0; c < count; c++)
        x[c] = vec_aes_last(x[c], cipher_get_round_key(cipher, previous_index, c),
                            cipher_get_round_key(cipher, last_index, c), cipher.inverse);
}

VEC_INLINE void cipher_run(struct cipher cipher, vec *x, size_t count) {
    cipher_begin(cipher, x, count);
    cipher_finish(cipher, 1, x, count);
}

/* Runs `cipher` on two vectors per chain, eight at a time, because more would not fit in x86's registers. */
VEC_INLINE void cipher_run_pairs(struct cipher cipher, vec x[2 * VEC_CHAINS]) {
    enum { VECTORS_PER_PASS = 8 };
    VEC_UNROLL
    for (size_t first = 0; first < 2 * VEC_CHAINS; first += VECTORS_PER_PASS)
        cipher_run(cipher, x + first, VECTORS_PER_PASS);
}

/* Applies the key expansion's SubWord (with RotWord and Rcon where `round` requires them) to each of `last_words`, and
 * XORs in `addend`. A last AES round does the substitution, after a shuffle that cancels its ShiftRows. */
VEC_INLINE vec run_expansion_step(vec last_words, vec addend, size_t round, size_t key_blocks) {
    const vec unshifted = VEC_OF(0x070a0d00U, 0x0b0e0104U, 0x0f020508U, 0x0306090cU);
    const vec unshifted_and_rotated = VEC_OF(0x040b0e01U, 0x080f0205U, 0x0c030609U, 0x00070a0dU);
    bool starts_key = round % key_blocks == 0;
    vec constant = vec_splat(starts_key ? schedule_get_round_constant(round / key_blocks) : 0);
    return vec_aes_last(vec_shuffle(last_words, starts_key ? unshifted_and_rotated : unshifted), (vec){0},
                        constant ^ addend, false);
}

/* Loads each lane's key, of `key_blocks` (1 or 2) blocks, into the first round keys of `keys`. */
VEC_INLINE void lane_keys_gather(struct lane_keys *keys, const uint8_t *const raw_keys[], size_t key_blocks) {
    FOR_EACH_CHAIN(c) {
        VEC_UNROLL
        for (size_t block = 0; block < key_blocks; block++)
            keys->round[block][c] = vec_gather(raw_keys + c * VEC_BLOCKS, block * AES_BLOCK_BYTES);
    }
}

/* Expands each lane's key, which is in the first `key_blocks` round keys of `keys`. Four chains at a time are
 * transposed to one vector per word position, so that one AES round serves four keys. */
VEC_INLINE void lane_keys_expand(struct lane_keys *keys, size_t key_blocks, size_t rounds) {
    for (size_t first = 0; first < VEC_CHAINS; first += BLOCK_WORDS) {
        vec recent[AES256_KEY_BYTES / AES_BLOCK_BYTES][BLOCK_WORDS];
        vec sums[COUNT_OF(recent)]; /* XOR of the four words */
        VEC_UNROLL
        for (size_t block = 0; block < key_blocks; block++) {
            FOR_EACH_WORD(w) {
                recent[block][w] = keys->round[block][first + w];
            }
            vec_transpose_words(recent[block]);
            sums[block] = recent[block][0] ^ recent[block][1] ^ recent[block][2] ^ recent[block][3];
        }
        VEC_UNROLL
        for (size_t round = key_blocks; round <= rounds; round++) {
            /* The next step depends only on the last word, so compute that first and derive the others from it. */
            vec *old = recent[round % key_blocks], *sum = &sums[round % key_blocks];
            vec next[BLOCK_WORDS];
            next[3] = run_expansion_step(recent[(round - 1) % key_blocks][3], *sum, round, key_blocks);
            *sum = old[1] ^ old[3];
            next[2] = next[3] ^ old[3];
            next[1] = next[2] ^ old[2];
            next[0] = next[1] ^ old[1];
            FOR_EACH_WORD(w) {
                old[w] = next[w];
            }
            vec_transpose_words(next);
            FOR_EACH_WORD(w) {
                keys->round[round][first + w] = next[w];
            }
        }
    }
}

#endif

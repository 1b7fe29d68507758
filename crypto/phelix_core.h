/* Phelix's state and block function. Define phelix_word before including this file: uint32_t for one message, or a
 * vector of uint32_t for one message per lane. Blocks are numbered from 0 at the start of initialization (the paper's i
 * + 8). */
#ifndef THRONG_CRYPTO_PHELIX_CORE_H
#define THRONG_CRYPTO_PHELIX_CORE_H

#include <stdint.h>

enum {
    PHELIX_KEY_WORDS = 8,
    PHELIX_NONCE_WORDS = 4,
    PHELIX_INIT_BLOCKS = 8,
    PHELIX_MIXING_BLOCKS = 8, /* between the message and the tag */
    PHELIX_TAG_WORDS = 4,
};
#define PHELIX_ASSOCIATED_MARK 0xaadaadaaU
#define PHELIX_TAG_MARK 0x912d94f1U

struct phelix_state {
    phelix_word z[5];
    phelix_word previous_z4[4]; /* z[4] after each of the last four blocks, indexed by block number modulo 4 */
};

/* The two key words of each block, indexed by block number modulo 8. The block number is added to `second` at use. */
struct phelix_schedule {
    phelix_word first[PHELIX_KEY_WORDS], second[PHELIX_KEY_WORDS];
};

#define PHELIX_INLINE static inline __attribute__((always_inline))

PHELIX_INLINE phelix_word phelix_rotate(phelix_word x, int bits) {
    return x << bits | x >> (32 - bits);
}

/* The paper's half-block function H. */
PHELIX_INLINE void phelix_run_half_block(phelix_word z[5], phelix_word plaintext, phelix_word key) {
    phelix_word a = z[0] + (z[3] ^ plaintext);
    phelix_word b = z[1] + z[4];
    phelix_word c = z[2] ^ a;
    phelix_word d = phelix_rotate(z[3], 15) ^ b;
    phelix_word e = phelix_rotate(z[4], 25) + c;

    a = phelix_rotate(a, 9) ^ (d + key);
    b = phelix_rotate(b, 10) ^ e;
    c = phelix_rotate(c, 17) + a;
    z[0] = phelix_rotate(a, 20);
    z[1] = phelix_rotate(b, 11);
    z[2] = phelix_rotate(c, 5);
    z[3] = phelix_rotate(d, 30) + b;
    z[4] = phelix_rotate(e, 13) ^ c;
}

/* Initializes `state` and schedule->second from `nonce` and the working key in schedule->first. `lengths` is 4 * key
 * bytes + 256 * (tag bits modulo 128). */
PHELIX_INLINE void phelix_init_state(struct phelix_state *state, struct phelix_schedule *schedule,
                                     const phelix_word nonce[PHELIX_NONCE_WORDS], uint32_t lengths) {
    const phelix_word *key = schedule->first;
#pragma GCC unroll 4
    for (uint32_t i = 0; i < PHELIX_NONCE_WORDS; i++) {
        uint32_t length_term = i == 1 ? lengths : 0;
        schedule->second[i] = key[i + 4] + nonce[i] + length_term;
        schedule->second[i + 4] = key[i] + (i - nonce[i]) + length_term;
        state->z[i] = key[i + 3] ^ nonce[i];
        state->previous_z4[i] = (phelix_word){0};
    }
    state->z[4] = key[7];
}

/* Runs the first half of block number `block` and returns its keystream word; phelix_absorb must follow. `slot` is
 * `block` modulo 4, passed separately so that unrolled callers keep the state in registers. */
PHELIX_INLINE phelix_word phelix_generate_keystream(struct phelix_state *state, const struct phelix_schedule *schedule,
                                                    uint64_t block, unsigned slot) {
    phelix_run_half_block(state->z, (phelix_word){0}, schedule->first[block % PHELIX_KEY_WORDS]);
    return state->z[4] + state->previous_z4[slot];
}

/* Runs the second half of block number `block`, which absorbs `plaintext`. `slot` is `block` modulo 4. */
PHELIX_INLINE void phelix_absorb(struct phelix_state *state, const struct phelix_schedule *schedule, uint64_t block,
                                 unsigned slot, phelix_word plaintext) {
    uint32_t count = (uint32_t)block + (slot == 3 ? (uint32_t)(block >> 31) : 0);
    phelix_run_half_block(state->z, plaintext, schedule->second[block % PHELIX_KEY_WORDS] + count);
    state->previous_z4[slot] = state->z[4];
}

#endif

/* Lane layout for ciphers that use only integer arithmetic: each lane is one 32-bit word of a vector, and a 16-byte
 * step is four vectors. */
#ifndef THRONG_CRYPTO_KERNELS_WORD_LANES_H
#define THRONG_CRYPTO_KERNELS_WORD_LANES_H

#include "crypto/kernels/group.h"

enum { STEP_WORDS = BLOCK_WORDS };
static_assert(VEC_CHAINS == STEP_WORDS, "a step must be a square matrix of words");

/* The plaintext length of each lane. */
struct word_ends {
    vec bytes;
    vec full_words, words; /* in words, rounded down and up */
    vec tail_bytes;        /* `bytes` modulo 4 */
    vec tail_mask;         /* the low `tail_bytes` bytes of a word */
};

/* Transposes `blocks`, one per lane, into `words`, one vector per word position. */
VEC_INLINE void words_from_blocks(const vec blocks[VEC_CHAINS], vec words[STEP_WORDS]) {
    FOR_EACH_WORD(w) {
        words[w] = blocks[w];
    }
    vec_transpose_words(words);
}

VEC_INLINE struct word_ends words_find_ends(const struct lane_group *group) {
    vec lengths[STEP_WORDS];
    words_from_blocks(group->length, lengths);
    vec tail_bytes = lengths[0] % 4;
    vec mask = (vec_compare_greater(tail_bytes, 0) & 0xff) | (vec_compare_greater(tail_bytes, 1) & 0xff00) |
               (vec_compare_greater(tail_bytes, 2) & 0xff0000);
    return (struct word_ends){lengths[0], lengths[0] / 4, (lengths[0] + 3) / 4, tail_bytes, mask};
}

/* Returns all ones in the bytes of word number `word` that are within each lane's plaintext. */
VEC_INLINE vec words_get_byte_mask(const struct word_ends *ends, ptrdiff_t word) {
    return vec_compare_greater(ends->full_words, word) | (vec_compare_greater(ends->words, word) & ends->tail_mask);
}

/* Loads the 16 bytes at `offset` from each lane's pointer in `sources`, transposed into `x`. */
VEC_INLINE void words_load(const uint8_t *const sources[GROUP_LANES], size_t offset, vec x[STEP_WORDS]) {
    FOR_EACH_CHAIN(c) {
        x[c] = vec_gather(sources + c * VEC_BLOCKS, offset);
    }
    vec_transpose_words(x);
}

/* Stores `x` at `offset` in each lane's output. Leaves `x` transposed. */
VEC_INLINE void words_store(const struct lane_group *group, size_t offset, vec x[STEP_WORDS]) {
    vec_transpose_words(x);
    group_scatter(group->out, offset, x);
}

#endif

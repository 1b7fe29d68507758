/* Multi-buffer CLOC. cloc.c implements the same mode for one message with any supported lengths. */
#ifndef THRONG_CRYPTO_KERNELS_GROUP_CLOC_H
#define THRONG_CRYPTO_KERNELS_GROUP_CLOC_H

#include "crypto/cloc.h"
#include "crypto/kernels/group.h"
#include "crypto/kernels/vec_aes.h"

#define CLOC_TOP_BIT_MASK VEC_OF(CLOC_TOP_BIT, 0, 0, 0)

VEC_INLINE vec cloc_tweak_f1(vec x) {
    return vec_shuffle_words(x, 0, 1, 0, 1) ^ vec_shuffle_words(x, 2, 3, 1, 2) ^
           vec_shuffle_words(x, ZERO_WORD, ZERO_WORD, 2, 3);
}

/* The paper's tweak functions f2 and g2. Applied twice it is g1, and four times, h. */
VEC_INLINE vec cloc_tweak_step(vec x) {
    return vec_shuffle_words(x, 1, 2, 3, 0) ^ vec_shuffle_words(x, ZERO_WORD, ZERO_WORD, ZERO_WORD, 1);
}

VEC_INLINE struct cipher cloc_make_cipher(const struct lane_keys *keys) {
    return (struct cipher){.keys = keys, .per_lane = true, .rounds = AES128_ROUNDS};
}

/* Computes the paper's V into `x`, for a one-block header and a 12-byte nonce. */
VEC_INLINE void cloc_hash_header(const struct lane_group *group, const struct lane_keys *keys, vec x[VEC_CHAINS]) {
    FOR_EACH_CHAIN(c) {
        x[c] = group->header[c] & ~CLOC_TOP_BIT_MASK;
    }
    cipher_run(cloc_make_cipher(keys), x, VEC_CHAINS);
    FOR_EACH_CHAIN(c) {
        vec top_bit_was_set =
            vec_compare_greater(vec_shuffle_words(group->header[c] & CLOC_TOP_BIT_MASK, 0, 0, 0, 0), 0);
        vec hashed =
            vec_select(top_bit_was_set, cloc_tweak_step(cloc_tweak_step(cloc_tweak_step(cloc_tweak_step(x[c])))), x[c]);
        x[c] = cloc_tweak_f1(hashed ^ group_get_nonce(group, c) ^ VEC_OF(0, 0, 0, CLOC_TOP_BIT));
    }
}

/* Returns the next input of the tag chain, for a step in which some lanes end. `byte_mask` selects the valid bytes of
 * `ciphertext`, and `continues_mask` the lanes that have more blocks. */
VEC_INLINE vec cloc_absorb_last(vec tag, vec ciphertext, vec byte_mask, vec continues_mask) {
    const vec shift_by_one_byte = VEC_OF(0x02010000U, 0x06050403U, 0x0a090807U, 0x0e0d0c0bU);
    vec padding = vec_shuffle(byte_mask, shift_by_one_byte) & ~byte_mask & (CLOC_TOP_BIT * 0x01010101U);
    vec full_block_mask = vec_shuffle(byte_mask, vec_splat(0x0f0f0f0fU));
    vec sum = tag ^ (ciphertext & byte_mask) ^ padding;
    return vec_select(continues_mask, sum, vec_select(full_block_mask, cloc_tweak_f1(sum), cloc_tweak_step(sum)));
}

/* Encrypts or decrypts the block at `offset` of every lane. `chains` holds the keystream chains, then the tag chains. A
 * partial last block is stored in full, with its trailing bytes unchanged: opening thus preserves the tag, and sealing
 * overwrites them with the tag later. */
VEC_INLINE void cloc_process_block(const struct lane_group *group, size_t offset, bool some_lane_ends, bool opening,
                                   vec chains[2 * VEC_CHAINS]) {
    vec *keystream = chains, *tag = chains + VEC_CHAINS;
    vec x[VEC_CHAINS];
    FOR_EACH_CHAIN(c) {
        x[c] = group_gather(group, c, offset);
        vec ciphertext = opening ? x[c] : x[c] ^ keystream[c];
        if (some_lane_ends) {
            vec byte_mask = group_get_byte_mask(group, c, offset);
            keystream[c] &= byte_mask;
            tag[c] = cloc_absorb_last(tag[c], ciphertext, byte_mask,
                                      group_get_active_mask(group, c, offset + AES_BLOCK_BYTES));
        } else {
            tag[c] ^= ciphertext;
        }
        x[c] ^= keystream[c];
        keystream[c] = ciphertext | CLOC_TOP_BIT_MASK;
    }
    group_scatter(group->out, offset, x);
}

static uintptr_t cloc_run_group(const struct suite *suite, struct suite_job *const jobs[], bool opening) {
    (void)suite;
    struct lane_group group;
    struct lane_keys keys;
    group_init(&group, jobs, 0, opening);
    lane_keys_gather(&keys, group.key, 1);
    lane_keys_expand(&keys, 1, AES128_ROUNDS);

    vec chains[2 * VEC_CHAINS], tags[VEC_CHAINS];
    cloc_hash_header(&group, &keys, chains);
    FOR_EACH_CHAIN(c) {
        vec g2 = cloc_tweak_step(chains[c]);
        chains[VEC_CHAINS + c] = vec_select(group_get_active_mask(&group, c, 0), g2, cloc_tweak_step(g2));
    }
    cipher_run_pairs(cloc_make_cipher(&keys), chains);
    FOR_EACH_CHAIN(c) {
        tags[c] = chains[VEC_CHAINS + c];
    }
    for (size_t offset = 0; offset < group.longest;) {
        size_t end = group_retire_lanes(&group, offset);
        for (; offset < end; offset += AES_BLOCK_BYTES) {
            if (offset + AES_BLOCK_BYTES == end) /* constant arguments keep the chain loop branch-free */
                cloc_process_block(&group, offset, true, opening, chains);
            else
                cloc_process_block(&group, offset, false, opening, chains);
            cipher_run_pairs(cloc_make_cipher(&keys), chains);
        }
        FOR_EACH_CHAIN(c) {
            tags[c] =
                vec_select(group_get_active_mask(&group, c, end - AES_BLOCK_BYTES), chains[VEC_CHAINS + c], tags[c]);
        }
    }
    group_finish(&group, jobs, tags, opening);
    return stack_get_mark();
}

static const struct lane_group_ops cloc_group = {
    .run = cloc_run_group,
    .lane_count = GROUP_LANES,
    .single_cost = {{600, 80}, {600, 80}},
    .group_cost = {{600 + 25 * VEC_CHAINS, 22 * VEC_CHAINS}, {600 + 25 * VEC_CHAINS, 22 * VEC_CHAINS}},
};

#endif

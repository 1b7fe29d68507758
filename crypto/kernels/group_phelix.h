/* Multi-buffer Phelix, with one record per 32-bit word of a vector. All lanes use the same block number: a lane whose
 * plaintext has ended computes its tag while the others are still encrypting. */
#ifndef THRONG_CRYPTO_KERNELS_GROUP_PHELIX_H
#define THRONG_CRYPTO_KERNELS_GROUP_PHELIX_H

#include "crypto/kernels/word_lanes.h"
#include "crypto/phelix.h"

typedef vec phelix_word;
#include "crypto/phelix_core.h"

enum {
    PHELIX_BODY_BLOCK = PHELIX_INIT_BLOCKS + STEP_WORDS,
    PHELIX_FINAL_BLOCKS = PHELIX_MIXING_BLOCKS + PHELIX_TAG_WORDS,
};

/* Loads each lane's key and nonce, runs the initialization blocks and absorbs the header. */
VEC_INLINE void phelix_init_lanes(struct phelix_state *state, struct phelix_schedule *schedule,
                                  const struct lane_group *group) {
    words_load(group->key, 0, schedule->first);
    words_load(group->key, AES_BLOCK_BYTES, schedule->first + STEP_WORDS);
    vec header[STEP_WORDS];
    words_from_blocks(group->header, header);
    const vec nonce[PHELIX_NONCE_WORDS] = {header[1], header[2], header[3], {0}};
    phelix_init_state(state, schedule, nonce, 4 * PHELIX_MAX_KEY_BYTES);

    for (uint64_t block = 0; block < PHELIX_BODY_BLOCK; block += STEP_WORDS) {
        uint32_t header_mask = block == PHELIX_INIT_BLOCKS ? UINT32_MAX : 0;
        state->z[1] ^= PHELIX_ASSOCIATED_MARK & header_mask;
        FOR_EACH_WORD(w) {
            phelix_generate_keystream(state, schedule, block + w, w);
            phelix_absorb(state, schedule, block + w, w, header[w] & header_mask);
        }
    }
    state->z[1] ^= PHELIX_ASSOCIATED_MARK;
}

/* Processes the four words `x`, from word index `first_word`, in place. They must be within every lane's plaintext, so
 * no masks are needed. */
VEC_INLINE void phelix_run_full_step(struct phelix_state *state, const struct phelix_schedule *schedule,
                                     size_t first_word, bool opening, vec x[STEP_WORDS]) {
    const uint32_t decrypt_mask = opening ? UINT32_MAX : 0;
    FOR_EACH_WORD(w) {
        uint64_t block = PHELIX_BODY_BLOCK + first_word + w;
        vec keystream = phelix_generate_keystream(state, schedule, block, w);
        phelix_absorb(state, schedule, block, w, x[w] ^ (keystream & decrypt_mask));
        x[w] ^= keystream;
    }
}

/* Processes the four words `x`, from word index `first_word`, in place. Bytes after a lane's plaintext are unchanged.
 * tag_words[w] records each lane's last finalization output at position w of a step; the last four outputs are its
 * tag. */
VEC_INLINE void phelix_run_masked_step(struct phelix_state *state, const struct phelix_schedule *schedule,
                                       const struct word_ends *ends, size_t first_word, bool opening, vec x[STEP_WORDS],
                                       vec tag_words[STEP_WORDS]) {
    const uint32_t decrypt_mask = opening ? UINT32_MAX : 0;
    FOR_EACH_WORD(w) {
        ptrdiff_t word = (ptrdiff_t)(first_word + w);
        uint64_t block = PHELIX_BODY_BLOCK + first_word + w;
        vec just_ended = (vec)(ends->words == (uint32_t)word);
        state->z[0] ^= just_ended & PHELIX_TAG_MARK;
        state->z[4] ^= just_ended & SUITE_HEADER_BYTES;

        vec in_body = vec_compare_greater(ends->words, word);
        vec byte_mask = words_get_byte_mask(ends, word);
        vec keystream = phelix_generate_keystream(state, schedule, block, w);
        vec plaintext = (x[w] ^ (keystream & decrypt_mask)) & byte_mask;
        phelix_absorb(state, schedule, block, w, vec_select(in_body, plaintext, ends->tail_bytes));
        x[w] ^= keystream & byte_mask;
        tag_words[w] = vec_select(vec_compare_greater(ends->words, word - PHELIX_FINAL_BLOCKS),
                                  keystream ^ ends->tail_bytes, tag_words[w]);
    }
}

/* Converts `tags` to one block per lane. Rotates each lane's words first, because its tag starts at the position in a
 * step where its plaintext ended. */
VEC_INLINE void phelix_align_tags(const struct word_ends *ends, vec tags[STEP_WORDS]) {
    VEC_UNROLL
    for (uint32_t rotation = 1; rotation < STEP_WORDS; rotation *= 2) {
        vec rotate_mask = vec_compare_greater(ends->words & rotation, 0);
        const vec unrotated[STEP_WORDS] = {tags[0], tags[1], tags[2], tags[3]};
        FOR_EACH_WORD(w) {
            tags[w] = vec_select(rotate_mask, unrotated[(w + rotation) % STEP_WORDS], unrotated[w]);
        }
    }
    vec_transpose_words(tags);
}

static uintptr_t phelix_run_group(const struct suite *suite, struct suite_job *const jobs[], bool opening) {
    (void)suite;
    struct lane_group group;
    struct phelix_state state;
    struct phelix_schedule schedule;
    group_init(&group, jobs, 0, opening);
    phelix_init_lanes(&state, &schedule, &group);
    const struct word_ends ends = words_find_ends(&group);

    vec x[STEP_WORDS] = {0}, tags[STEP_WORDS] = {0};
    size_t offset = 0;
    for (; offset + AES_BLOCK_BYTES < group.shortest; offset += AES_BLOCK_BYTES) {
        words_load(group.in, offset, x);
        phelix_run_full_step(&state, &schedule, offset / sizeof(uint32_t), opening, x);
        words_store(&group, offset, x);
    }
    for (size_t end = offset; offset < group.longest + PHELIX_FINAL_BLOCKS * sizeof(uint32_t);
         offset += AES_BLOCK_BYTES) {
        bool in_body = offset < group.longest;
        if (in_body && offset == end)
            end = group_retire_lanes(&group, offset);
        if (in_body)
            words_load(group.in, offset, x);
        phelix_run_masked_step(&state, &schedule, &ends, offset / sizeof(uint32_t), opening, x, tags);
        if (in_body)
            words_store(&group, offset, x);
    }
    phelix_align_tags(&ends, tags);
    group_finish(&group, jobs, tags, opening);
    return stack_get_mark();
}

#define PHELIX_GROUP                                                                                                   \
    {                                                                                                                  \
        .run = phelix_run_group,                                                                                       \
        .lane_count = GROUP_LANES,                                                                                     \
        .single_cost = {{700, 80}, {700, 80}},                                                                         \
        .group_cost = {{1300, 140}, {1300, 140}},                                                                      \
    }

#endif

/* A lane group: records that are processed together in SIMD lanes, 16 bytes per step. Lane c * VEC_BLOCKS + i is block
 * i of chain c.
 *
 * A lane whose record has ended aliases lane 0, which has the longest record: it reads that record and writes garbage
 * over it. Each step loads all lanes before it stores any, and stores lane 0 last, which overwrites the garbage. The
 * loops therefore need no per-lane mask or branch. */
#ifndef THRONG_CRYPTO_KERNELS_GROUP_H
#define THRONG_CRYPTO_KERNELS_GROUP_H

#include <assert.h>

#include "crypto/job.h"
#include "crypto/kernels/vec.h"
#include "crypto/tag_check.h"
#include "crypto/wipe.h"

enum { GROUP_LANES = VEC_CHAINS * VEC_BLOCKS };
static_assert((int)GROUP_LANES <= KERNEL_MAX_LANES, "a group must not exceed KERNEL_MAX_LANES");

struct lane_group {
    vec header[VEC_CHAINS];
    vec length[VEC_CHAINS]; /* plaintext length, in each word of the lane's block */
    const uint8_t *key[GROUP_LANES];
    const uint8_t *in[GROUP_LANES];
    uint8_t *out[GROUP_LANES];
    uint8_t *tag[GROUP_LANES];
    size_t end[GROUP_LANES]; /* body length, rounded up to whole blocks */
    size_t shortest, longest;
};

/* Loads the headers, pointers and lengths of `jobs` into `group`. jobs[0] must have the most blocks. */
VEC_INLINE void group_init(struct lane_group *group, struct suite_job *const jobs[], size_t pad_mask, bool opening) {
    const uint8_t *headers[GROUP_LANES];
    size_t shortest = SIZE_MAX;
    VEC_UNROLL
    for (size_t lane = 0; lane < GROUP_LANES; lane++) {
        const struct suite_job job = *jobs[lane];
        size_t plaintext_bytes = job_get_plaintext_bytes(&job);
        size_t end = job_get_block_count(&job) * AES_BLOCK_BYTES;
        headers[lane] = job.record;
        group->key[lane] = job.key;
        group->in[lane] = opening ? job_get_body(&job) : job.plaintext;
        group->out[lane] = job_get_body(&job);
        group->tag[lane] = job_get_body(&job) + ((plaintext_bytes + pad_mask) & ~pad_mask);
        group->end[lane] = end;
        shortest = MIN(shortest, end);
    }
    group->shortest = shortest;
    group->longest = group->end[0];
    const uint32_t length_field = 0x80800000U | JOB_LENGTH_OFFSET << 8 | (JOB_LENGTH_OFFSET + 1);
    FOR_EACH_CHAIN(c) {
        group->header[c] = vec_gather(headers + c * VEC_BLOCKS, 0);
        group->length[c] = vec_shuffle(group->header[c], vec_splat(length_field));
    }
}

/* Redirects to lane 0 the lanes that end at or before `offset`, and returns the next offset at which a lane ends. */
VEC_INLINE size_t group_retire_lanes(struct lane_group *group, size_t offset) {
    if (offset < group->shortest)
        return group->shortest;
    size_t next = group->longest;
    for (size_t lane = 1; lane < GROUP_LANES; lane++) {
        size_t source_lane = group->end[lane] > offset ? lane : 0;
        group->in[lane] = group->in[source_lane];
        group->out[lane] = group->out[source_lane];
        next = MIN(next, group->end[source_lane]);
    }
    return next;
}

/* Loads the input block at `offset` of each lane of `chain`. */
VEC_INLINE vec group_gather(const struct lane_group *group, size_t chain, size_t offset) {
    return vec_gather(group->in + chain * VEC_BLOCKS, offset);
}

/* Stores each lane's block of `x` at `offset` from its pointer in `destinations`, lane 0 last. */
VEC_INLINE void group_scatter(uint8_t *const destinations[GROUP_LANES], size_t offset, const vec x[VEC_CHAINS]) {
    FOR_EACH_CHAIN(c) {
        size_t chain = VEC_CHAINS - 1 - c;
        vec_scatter(destinations + chain * VEC_BLOCKS, offset, x[chain]);
    }
}

/* Returns all ones in the lanes of `chain` whose plaintext has a byte at `offset`. */
VEC_INLINE vec group_get_active_mask(const struct lane_group *group, size_t chain, size_t offset) {
    return vec_compare_greater(group->length[chain], (ptrdiff_t)offset);
}

/* Returns all ones in the bytes of the block at `offset` that are within the plaintext. Meaningful only for lanes that
 * are active at `offset`. */
VEC_INLINE vec group_get_byte_mask(const struct lane_group *group, size_t chain, size_t offset) {
    const vec byte_indexes =
        VEC_OF(make_word_pattern(0), make_word_pattern(1), make_word_pattern(2), make_word_pattern(3));
    vec last_byte_index = vec_shuffle((group->length[chain] - 1) & (AES_BLOCK_BYTES - 1), (vec){0});
    return ~(vec)((vec_bytes)byte_indexes > (vec_bytes)last_byte_index) |
           group_get_active_mask(group, chain, offset + AES_BLOCK_BYTES);
}

/* Returns each lane's nonce, zero-padded to a block. */
VEC_INLINE vec group_get_nonce(const struct lane_group *group, size_t chain) {
    return vec_shuffle_words(group->header[chain], 1, 2, 3, ZERO_WORD);
}

/* When sealing, writes `tags` to the records. When `opening`, verifies them, sets each job's `valid` and wipes the body
 * of each invalid record. */
static void group_finish(const struct lane_group *group, struct suite_job *const jobs[], const vec tags[VEC_CHAINS],
                         bool opening) {
    if (!opening) {
        group_scatter(group->tag, 0, tags);
        return;
    }
    uint64_t differences[GROUP_LANES][2];
    FOR_EACH_CHAIN(c) {
        vec difference = tags[c] ^ vec_gather((const uint8_t *const *)group->tag + c * VEC_BLOCKS, 0);
        vec_store((uint8_t *)differences + c * VEC_BYTES, difference);
    }
    bool valid[GROUP_LANES];
    for (size_t lane = 0; lane < GROUP_LANES; lane++)
        valid[lane] = (differences[lane][0] | differences[lane][1]) == 0;
    tag_declassify_results(valid, GROUP_LANES);
    for (size_t lane = 0; lane < GROUP_LANES; lane++) {
        jobs[lane]->valid = valid[lane];
        if (UNLIKELY(!valid[lane]))
            sodium_memzero(job_get_body(jobs[lane]), (size_t)(group->tag[lane] - job_get_body(jobs[lane])));
    }
}

#endif

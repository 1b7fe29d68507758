/* Multi-buffer CBC with GMAC. The four suites that use it differ only in the source of a lane's round keys. */
#ifndef THRONG_CRYPTO_KERNELS_GROUP_CBC_H
#define THRONG_CRYPTO_KERNELS_GROUP_CBC_H

#include "crypto/gmac.h"
#include "crypto/kernels/group.h"
#include "crypto/kernels/vec_aes.h"
#include "crypto/kernels/vec_ghash.h"

/* Loads each lane's `stored` schedule into `keys`: all of it if `opening`, and otherwise only the encryption round
 * keys. */
VEC_INLINE void cbc_load_schedules(struct lane_keys *keys, const uint8_t *const stored[GROUP_LANES], bool opening) {
    size_t count = opening ? COUNT_OF(keys->round) : AES256_ROUNDS + 1;
    for (size_t first = 0; first < count; first += VEC_BLOCKS) {
        for (size_t c = 0; c < VEC_CHAINS; c++) {
            vec rows[VEC_BLOCKS];
            VEC_UNROLL
            for (size_t i = 0; i < VEC_BLOCKS; i++)
                rows[i] = vec_load(stored[c * VEC_BLOCKS + i] + first * AES_BLOCK_BYTES);
            vec_transpose_blocks(rows);
            VEC_UNROLL
            for (size_t i = 0; i < VEC_BLOCKS; i++)
                keys->round[first + i][c] = rows[i];
        }
    }
}

VEC_INLINE void cbc_invert_round_key(struct lane_keys *keys, size_t round) {
    FOR_EACH_CHAIN(c) {
        keys->round[schedule_get_inverse_index(AES256_ROUNDS, round)][c] =
            vec_inverse_mix_columns(keys->round[round][c]);
    }
}

/* Derives each lane's key from its serial into round keys 0 and 1. Each master round key is loaded once for both
 * blocks. */
VEC_INLINE void cbc_derive_keys(struct lane_keys *keys, struct suite_job *const jobs[]) {
    enum { CHAINS_PER_PASS = 4 };
    for (size_t first = 0; first < VEC_CHAINS; first += CHAINS_PER_PASS) {
        const uint8_t *masters[CHAINS_PER_PASS * VEC_BLOCKS];
        vec x[CHAINS_PER_PASS][2] = {0};
        VEC_UNROLL
        for (size_t i = 0; i < COUNT_OF(masters); i++) {
            const struct suite_job *job = jobs[first * VEC_BLOCKS + i];
            uint32_t serial;
            memcpy(&serial, job->key, sizeof serial);
            x[i / VEC_BLOCKS][0][i % VEC_BLOCKS * BLOCK_WORDS] = serial;
            masters[i] = job->shared_key;
        }
        VEC_UNROLL
        for (size_t round = 0; round <= AES256_ROUNDS; round++) {
            VEC_UNROLL
            for (size_t c = 0; c < CHAINS_PER_PASS; c++) {
                vec key = vec_gather(masters + c * VEC_BLOCKS, round * AES_BLOCK_BYTES);
                vec previous_key =
                    round == 0 ? key : vec_gather(masters + c * VEC_BLOCKS, (round - 1) * AES_BLOCK_BYTES);
                if (round == 0)
                    x[c][1] = x[c][0] | VEC_OF(0, 0, 0, htobe32(1));
                VEC_UNROLL
                for (size_t block = 0; block < 2; block++)
                    x[c][block] =
                        vec_pin(round == 0              ? vec_aes_first(x[c][block], key)
                                : round < AES256_ROUNDS ? vec_aes_round(x[c][block], previous_key, key, false)
                                                        : vec_aes_last(x[c][block], previous_key, key, false));
            }
        }
        VEC_UNROLL
        for (size_t c = 0; c < CHAINS_PER_PASS; c++) {
            keys->round[0][first + c] = x[c][0];
            keys->round[1][first + c] = x[c][1];
        }
    }
}

/* Expands each lane's stored or derived key, including the decryption round keys if `opening`. */
VEC_INLINE void cbc_expand_schedules(struct lane_keys *keys, const struct lane_group *group,
                                     struct suite_job *const jobs[], bool has_derived_keys, bool opening) {
    if (has_derived_keys)
        cbc_derive_keys(keys, jobs);
    else
        lane_keys_gather(keys, group->key, AES256_KEY_BYTES / AES_BLOCK_BYTES);
    lane_keys_expand(keys, AES256_KEY_BYTES / AES_BLOCK_BYTES, AES256_ROUNDS);
    for (size_t round = 1; opening && round < AES256_ROUNDS; round++)
        cbc_invert_round_key(keys, round);
}

/* Loads each lane's key group schedule and substitutes the client's K1 and K2. */
VEC_INLINE void cbc_load_aess_schedules(struct lane_keys *keys, const struct lane_group *group,
                                        struct suite_job *const jobs[], bool opening) {
    const uint8_t *shared_keys[GROUP_LANES];
    for (size_t lane = 0; lane < GROUP_LANES; lane++)
        shared_keys[lane] = jobs[lane]->shared_key;
    cbc_load_schedules(keys, shared_keys, opening);
    FOR_EACH_CHAIN(c) {
        keys->round[AESS_K1_ROUND][c] = vec_gather(group->key + c * VEC_BLOCKS, 0);
        keys->round[AESS_K2_ROUND][c] = vec_gather(group->key + c * VEC_BLOCKS, AES_BLOCK_BYTES);
    }
    if (opening) {
        cbc_invert_round_key(keys, AESS_K1_ROUND);
        cbc_invert_round_key(keys, AESS_K2_ROUND);
    }
}

/* Per-lane state. `hash` has its latest block added but not yet multiplied, so that the multiplication overlaps the
 * next cipher call. */
struct cbc_state {
    struct field_factor hash_key[VEC_CHAINS];
    vec hash[VEC_CHAINS];
    vec final_hash[VEC_CHAINS]; /* `hash` at the end of the lane's record */
    vec chain[VEC_CHAINS];      /* the IV, then the previous ciphertext block */
};

VEC_INLINE struct cipher cbc_make_cipher(const struct lane_keys *keys, bool inverse) {
    return (struct cipher){.keys = keys, .per_lane = true, .inverse = inverse, .rounds = AES256_ROUNDS};
}

/* Runs `cipher` on `x`, and multiplies each chain's `hash` by its `hash_key`. The two use different execution units,
 * but overlap only if the multiplications are interleaved with the rounds. */
VEC_INLINE void cbc_run_cipher_and_multiply(struct cipher cipher, vec x[VEC_CHAINS], vec hash[VEC_CHAINS],
                                            const struct field_factor hash_key[VEC_CHAINS]) {
    cipher_begin(cipher, x, VEC_CHAINS);
    VEC_UNROLL
    for (size_t round = 1, c = 0; round < AES256_ROUNDS; round++) {
        cipher_run_round(cipher, round, x, VEC_CHAINS);
        if (c * (AES256_ROUNDS - 1) < round * VEC_CHAINS) {
            vec_force_store(&hash[c], field_multiply(hash[c], hash_key[c]));
            c++;
        }
    }
    cipher_finish(cipher, AES256_ROUNDS, x, VEC_CHAINS);
}

VEC_INLINE void cbc_make_counter_blocks(const struct lane_group *group, uint32_t counter, vec x[VEC_CHAINS]) {
    FOR_EACH_CHAIN(c) {
        x[c] = group_get_nonce(group, c) | VEC_OF(0, 0, 0, htobe32(counter));
    }
}

/* Computes each lane's hash key and IV, and hashes its header. The key and the IV are independent, so they are
 * pipelined together. */
VEC_INLINE void cbc_init_state(struct cbc_state *state, const struct lane_group *group, const struct lane_keys *keys) {
    vec x[2 * VEC_CHAINS] = {0};
    cbc_make_counter_blocks(group, GMAC_RECORD_IV, x + VEC_CHAINS);
    cipher_run_pairs(cbc_make_cipher(keys, false), x);
    FOR_EACH_CHAIN(c) {
        struct field_factor h = field_prepare_factor(field_convert_hash_key(x[c]));
        vec_force_store(&state->hash_key[c].lows, h.lows);
        vec_force_store(&state->hash_key[c].highs, h.highs);
        state->hash[c] = state->final_hash[c] = field_reverse_bytes(group->header[c]);
        state->chain[c] = x[VEC_CHAINS + c];
    }
}

/* Encrypts and hashes every lane's blocks from `offset` to `end`, the next offset at which a lane ends. */
VEC_INLINE void cbc_seal_blocks(struct cbc_state *state, const struct lane_group *group, const struct lane_keys *keys,
                                size_t offset, size_t end) {
    vec x[VEC_CHAINS];
    FOR_EACH_CHAIN(c) {
        x[c] = state->chain[c];
    }
    for (; offset < end; offset += AES_BLOCK_BYTES) {
        if (offset + AES_BLOCK_BYTES < end) {
            FOR_EACH_CHAIN(c) {
                x[c] = vec_pin(x[c] ^ group_gather(group, c, offset));
            }
        } else {
            FOR_EACH_CHAIN(c) {
                x[c] = vec_pin(x[c] ^ (group_gather(group, c, offset) & group_get_byte_mask(group, c, offset)));
            }
        }
        cbc_run_cipher_and_multiply(cbc_make_cipher(keys, false), x, state->hash, state->hash_key);
        FOR_EACH_CHAIN(c) {
            vec_force_store(&state->hash[c], state->hash[c] ^ field_reverse_bytes(x[c]));
        }
        group_scatter(group->out, offset, x);
    }
    FOR_EACH_CHAIN(c) {
        state->chain[c] = x[c];
    }
}

/* Hashes and decrypts every lane's blocks from `offset` to `end`, the next offset at which a lane ends. */
VEC_INLINE void cbc_open_blocks(struct cbc_state *state, const struct lane_group *group, const struct lane_keys *keys,
                                size_t offset, size_t end) {
    for (; offset < end; offset += AES_BLOCK_BYTES) {
        vec x[VEC_CHAINS];
        FOR_EACH_CHAIN(c) {
            x[c] = group_gather(group, c, offset);
        }
        cbc_run_cipher_and_multiply(cbc_make_cipher(keys, true), x, state->hash, state->hash_key);
        FOR_EACH_CHAIN(c) {
            vec ciphertext = group_gather(group, c, offset);
            x[c] = vec_pin(x[c] ^ state->chain[c]);
            vec_force_store(&state->chain[c], ciphertext);
            vec_force_store(&state->hash[c], state->hash[c] ^ field_reverse_bytes(ciphertext));
        }
        group_scatter(group->out, offset, x);
    }
}

VEC_INLINE void cbc_process_bodies(struct cbc_state *state, struct lane_group *group, const struct lane_keys *keys,
                                   bool opening) {
    for (size_t offset = 0, end; offset < group->longest; offset = end) {
        end = group_retire_lanes(group, offset);
        if (opening)
            cbc_open_blocks(state, group, keys, offset, end);
        else
            cbc_seal_blocks(state, group, keys, offset, end);
        FOR_EACH_CHAIN(c) {
            state->final_hash[c] =
                vec_select(group_get_active_mask(group, c, offset), state->hash[c], state->final_hash[c]);
        }
    }
}

VEC_INLINE void cbc_compute_tags(struct cbc_state *state, const struct lane_group *group, const struct lane_keys *keys,
                                 vec tags[VEC_CHAINS]) {
    const uint32_t pad_mask = AES_BLOCK_BYTES - 1;
    vec masks[VEC_CHAINS];
    cbc_make_counter_blocks(group, GMAC_TAG_MASK, masks);
    cbc_run_cipher_and_multiply(cbc_make_cipher(keys, false), masks, state->final_hash, state->hash_key);
    FOR_EACH_CHAIN(c) {
        vec hashed_bits = ((group->length[c] + SUITE_HEADER_BYTES + pad_mask) & ~pad_mask) * 8;
        vec lengths = hashed_bits & VEC_OF(0, 0, UINT32_MAX, 0); /* GMAC's length block, byte-reversed */
        tags[c] = field_reverse_bytes(field_multiply(state->final_hash[c] ^ lengths, state->hash_key[c])) ^ masks[c];
    }
}

static uintptr_t cbc_run_group(const struct suite *suite, struct suite_job *const jobs[], bool opening) {
    struct lane_group group;
    struct lane_keys keys;
    group_init(&group, jobs, AES_BLOCK_BYTES - 1, opening);
    if (suite->id == SUITE_SCHEME1)
        cbc_load_schedules(&keys, group.key, opening);
    else if (suite->id == SUITE_SCHEME_S)
        cbc_load_aess_schedules(&keys, &group, jobs, opening);
    else
        cbc_expand_schedules(&keys, &group, jobs, suite->has_derived_keys, opening);

    struct cbc_state state;
    cbc_init_state(&state, &group, &keys);
    cbc_process_bodies(&state, &group, &keys, opening);
    vec tags[VEC_CHAINS];
    cbc_compute_tags(&state, &group, &keys, tags);
    group_finish(&group, jobs, tags, opening);
    return stack_get_mark();
}

static const struct lane_group_ops cbc_group = {
    .run = cbc_run_group,
    .lane_count = GROUP_LANES,
    /* The single-record path decrypts with full vectors, so opening long records in a group pays off only if more lanes
     * are filled. */
    .single_cost = {{450, 64}, {550, 22 / VEC_BLOCKS}},
    .group_cost = {{120 * VEC_CHAINS, 16 * VEC_CHAINS}, {140 * VEC_CHAINS, 16 * VEC_CHAINS}},
};

#endif

/* Compares the vector Poly1305 with libsodium's on edge cases that random keys would never hit: the largest carries,
 * and hashes close to the modulus. */
#include <sodium.h>

#include "common/testing.h"

#define VEC_BLOCKS 1
#define VEC_CHAINS 4
#ifdef __x86_64__
#include "crypto/kernels/x86.h"
#else
#include "crypto/kernels/arm.h"
#endif

#include "crypto/kernels/vec_poly1305.h"

enum { LANES = BLOCK_WORDS, MAX_BLOCKS = 6, TRIALS = 50000 };

/* Fills `block` with all ones or all zeros, varied in the lowest bits, and sometimes with a random prefix. */
static void generate_edge_case_block(struct prng *prng, uint8_t block[AES_BLOCK_BYTES]) {
    uint64_t kind = prng_next_below(prng, 8);
    memset(block, kind % 2 == 0 ? 0 : 0xff, AES_BLOCK_BYTES);
    block[0] ^= (uint8_t)prng_next_below(prng, 8);
    if (kind >= 6)
        prng_fill(prng, block, 1 + prng_next_below(prng, AES_BLOCK_BYTES));
}

static void load_words(uint8_t lanes[LANES][AES_BLOCK_BYTES], vec words[BLOCK_WORDS]) {
    memcpy(words, lanes, LANES * AES_BLOCK_BYTES);
    vec_transpose_words(words);
}

static void test_every_lane_matches_libsodium_on_edge_cases(void **state) {
    (void)state;
    struct prng prng = {1};
    for (size_t trial = 0; trial < TRIALS; trial++) {
        uint8_t input[2 + MAX_BLOCKS][LANES][AES_BLOCK_BYTES]; /* r, the pad, and then the message */
        size_t blocks = 1 + prng_next_below(&prng, MAX_BLOCKS);
        for (size_t i = 0; i < (2 + blocks) * LANES; i++)
            generate_edge_case_block(&prng, input[i / LANES][i % LANES]);

        struct poly_key key;
        vec words[2 * BLOCK_WORDS], hash[POLY_LIMBS] = {0}, tags[BLOCK_WORDS];
        load_words(input[0], words);
        load_words(input[1], words + BLOCK_WORDS);
        poly_set_key(&key, words);
        for (size_t i = 0; i < blocks; i++) {
            load_words(input[2 + i], words);
            poly_absorb(hash, &key, words);
        }
        poly_finish(hash, &key, tags);
        vec_transpose_words(tags);

        for (size_t lane = 0; lane < LANES; lane++) {
            uint8_t lane_input[(2 + MAX_BLOCKS) * AES_BLOCK_BYTES], expected[AES_BLOCK_BYTES];
            for (size_t i = 0; i < 2 + blocks; i++)
                memcpy(lane_input + i * AES_BLOCK_BYTES, input[i][lane], AES_BLOCK_BYTES);
            crypto_onetimeauth_poly1305(expected, lane_input + 2 * AES_BLOCK_BYTES, blocks * AES_BLOCK_BYTES,
                                        lane_input);
            assert_memory_equal(&tags[lane], expected, sizeof expected);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_every_lane_matches_libsodium_on_edge_cases)};
    return sodium_init() < 0 || cmocka_run_group_tests(tests, NULL, NULL);
}

#include <sodium.h>

#include "crypto/cloc.h"
#include "crypto/phelix.h"
#include "crypto/tests/fixture.h"

enum { TEXT_BYTES = 37, LONG_BLOCKS = 70 };

struct sample {
    uint8_t key[33], nonce[17], associated_data[19], plaintext[TEXT_BYTES], ciphertext[TEXT_BYTES], tag[17];
};

static struct aead_message make_sample_message(struct sample *sample, size_t nonce_bytes, size_t tag_bytes) {
    prng_fill(&(struct prng){1}, sample, sizeof *sample);
    return (struct aead_message){sample->nonce,
                                 nonce_bytes,
                                 sample->associated_data,
                                 sizeof sample->associated_data,
                                 sample->plaintext,
                                 sample->ciphertext,
                                 TEXT_BYTES,
                                 sample->tag,
                                 tag_bytes};
}

typedef enum aead_result open_fn(const void *key, const struct aead_message *message);

static enum aead_result open_phelix(const void *key, const struct aead_message *message) {
    return phelix_open(key, message);
}

static enum aead_result open_cloc(const void *key, const struct aead_message *message) {
    return cloc_open(key, message);
}

/* Checks that `message` opens regardless of the byte after its tag, and fails once a bit of the tag's last byte is
 * flipped. */
static void check_open(open_fn *open, const void *key, struct sample *sample, struct aead_message message) {
    uint8_t opened[TEXT_BYTES];
    message.in = sample->ciphertext;
    message.out = opened;
    sample->tag[message.tag_bytes] ^= 1;
    assert_int_equal(open(key, &message), AEAD_OK);
    assert_memory_equal(opened, sample->plaintext, TEXT_BYTES);
    sample->tag[message.tag_bytes - 1] ^= 1;
    assert_int_equal(open(key, &message), AEAD_AUTH_FAILED);
    assert_true(sodium_is_zero(opened, TEXT_BYTES));
}

static void test_phelix_keystream_differs_for_every_key_and_tag_length(void **state) {
    (void)state;
    uint8_t previous_ciphertext[TEXT_BYTES] = {0};
    for (size_t key_bytes = 0; key_bytes <= PHELIX_MAX_KEY_BYTES; key_bytes++) {
        for (size_t tag_bytes = 1; tag_bytes <= AEAD_MAX_TAG_BYTES; tag_bytes++) {
            struct sample sample;
            struct aead_message message = make_sample_message(&sample, PHELIX_NONCE_BYTES, tag_bytes);
            struct phelix_key key;
            assert_true(phelix_init(&key, sample.key, key_bytes));
            assert_int_equal(phelix_seal(&key, &message), AEAD_OK);
            assert_memory_not_equal(sample.ciphertext, previous_ciphertext, TEXT_BYTES);
            memcpy(previous_ciphertext, sample.ciphertext, TEXT_BYTES);
            check_open(open_phelix, &key, &sample, message);
        }
    }
}

static void test_cloc_accepts_all_lengths_and_truncates_tag(void **state) {
    (void)state;
    for (size_t key_bytes = AES128_KEY_BYTES; key_bytes <= AES256_KEY_BYTES; key_bytes *= 2) {
        for (size_t nonce_bytes = 1; nonce_bytes <= CLOC_MAX_NONCE_BYTES; nonce_bytes++) {
            struct sample full_tag_sample, sample;
            struct aes_key key;
            struct aead_message message = make_sample_message(&full_tag_sample, nonce_bytes, AEAD_MAX_TAG_BYTES);
            assert_true(aes_init(&key, &kernel_portable, full_tag_sample.key, key_bytes));
            assert_int_equal(cloc_seal(&key, &message), AEAD_OK);
            FOR_EACH_KERNEL(kernel) {
                assert_true(aes_init(&key, kernel, full_tag_sample.key, key_bytes));
                for (size_t tag_bytes = 1; tag_bytes <= AEAD_MAX_TAG_BYTES; tag_bytes++) {
                    message = make_sample_message(&sample, nonce_bytes, tag_bytes);
                    assert_int_equal(cloc_seal(&key, &message), AEAD_OK);
                    assert_memory_equal(sample.ciphertext, full_tag_sample.ciphertext, TEXT_BYTES);
                    assert_memory_equal(sample.tag, full_tag_sample.tag, tag_bytes);
                    check_open(open_cloc, &key, &sample, message);
                }
            }
        }
    }
}

static void test_unsupported_lengths_are_rejected(void **state) {
    (void)state;
    struct sample sample;
    make_sample_message(&sample, 0, 0);
    struct aes_key aes;
    struct phelix_key phelix;
    assert_false(aes_init(&aes, kernel_get_usable(0), sample.key, 24));
    assert_false(phelix_init(&phelix, sample.key, 33));
    assert_true(aes_init(&aes, kernel_get_usable(0), sample.key, 16));
    assert_true(phelix_init(&phelix, NULL, 0));

    static const struct {
        size_t cloc_nonce, phelix_nonce, tag;
    } cases[] = {{0, 15, 16}, {16, 17, 16}, {12, 16, 0}, {12, 16, 17}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct aead_message message = make_sample_message(&sample, cases[i].cloc_nonce, cases[i].tag);
        assert_int_equal(cloc_seal(&aes, &message), AEAD_BAD_LENGTH);
        assert_int_equal(cloc_open(&aes, &message), AEAD_BAD_LENGTH);
        message.nonce_bytes = cases[i].phelix_nonce;
        assert_int_equal(phelix_seal(&phelix, &message), AEAD_BAD_LENGTH);
        assert_int_equal(phelix_open(&phelix, &message), AEAD_BAD_LENGTH);
    }
}

/* The block counts cover every combination of full stripes and remainder, at every vector width. */
static void test_kernels_agree_on_cbc_and_gmac_for_every_block_count(void **state) {
    (void)state;
    struct prng prng = {2};
    for (size_t blocks = 0; blocks <= LONG_BLOCKS; blocks++) {
        uint8_t key[AES256_KEY_BYTES], iv[AES_BLOCK_BYTES], expected_tag[AES_BLOCK_BYTES], tag[AES_BLOCK_BYTES];
        uint8_t plaintext[(LONG_BLOCKS + 1) * AES_BLOCK_BYTES], expected[sizeof plaintext], out[sizeof plaintext];
        prng_fill(&prng, key, sizeof key);
        prng_fill(&prng, iv, sizeof iv);
        prng_fill(&prng, plaintext, sizeof plaintext);
        size_t key_bytes = blocks % 3 == 0 ? AES128_KEY_BYTES : AES256_KEY_BYTES;
        size_t bytes = blocks * AES_BLOCK_BYTES, hashed_bytes = bytes + prng_next_below(&prng, AES_BLOCK_BYTES);
        struct aes_key aes;
        assert_true(aes_init(&aes, &kernel_portable, key, key_bytes));
        aes_cbc_encrypt(&aes, iv, plaintext, expected, blocks);
        aes_compute_gmac(&aes, iv, plaintext, hashed_bytes, expected_tag);
        FOR_EACH_KERNEL(kernel) {
            assert_true(aes_init(&aes, kernel, key, key_bytes));
            aes_cbc_encrypt(&aes, iv, plaintext, out, blocks);
            assert_memory_equal(out, expected, bytes);
            aes_cbc_decrypt(&aes, iv, expected, out, blocks);
            assert_memory_equal(out, plaintext, bytes);
            aes_compute_gmac(&aes, iv, plaintext, hashed_bytes, tag);
            assert_memory_equal(tag, expected_tag, sizeof tag);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_phelix_keystream_differs_for_every_key_and_tag_length),
        cmocka_unit_test(test_cloc_accepts_all_lengths_and_truncates_tag),
        cmocka_unit_test(test_unsupported_lengths_are_rejected),
        cmocka_unit_test(test_kernels_agree_on_cbc_and_gmac_for_every_block_count),
    };
    return cmocka_run_group_tests(tests, fixture_set_up, NULL);
}

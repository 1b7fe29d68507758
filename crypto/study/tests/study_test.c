#include "common/testing.h"

#include <gcrypt.h>
#include <jansson.h>
#include <math.h>
#include <sodium.h>

#include "crypto/study/elastic_modes.h"
#include "crypto/study/wrapped.h"

enum { MAX_MESSAGE_BYTES = 128, AVALANCHE_TRIALS = 6, SIGMAS = 6 };

struct byte_buffer {
    uint8_t data[MAX_MESSAGE_BYTES];
    size_t length;
};

static struct prng prng;
static struct error error;
static struct elastic_keyring keyring;

static struct byte_buffer generate_random_bytes(size_t length) {
    struct byte_buffer bytes = {.length = length};
    prng_fill(&prng, bytes.data, length);
    return bytes;
}

static const char *get_string_field(const json_t *vector, const char *name) {
    return json_string_value(json_object_get(vector, name));
}

static struct byte_buffer decode_hex_field(const json_t *vector, const char *name) {
    struct byte_buffer bytes;
    const char *hex = get_string_field(vector, name);
    assert_int_equal(sodium_hex2bin(bytes.data, MAX_MESSAGE_BYTES, hex, strlen(hex), NULL, &bytes.length, NULL), 0);
    return bytes;
}

static void assert_field_equal(const json_t *vector, const char *name, const struct byte_buffer *actual) {
    assert_memory_equal(actual->data, decode_hex_field(vector, name).data, actual->length);
}

/* Checks `cipher` against the vectors in `path` that are for `algorithm` with a 128-bit key. Returns how many it
 * checked. */
static size_t check_published_vectors(const char *path, const char *algorithm, const struct base_cipher *cipher) {
    json_t *file = json_load_file(path, 0, NULL), *vector;
    size_t index, checked = 0;
    json_array_foreach(json_object_get(file, "vectors"), index, vector) {
        if (strcmp(get_string_field(vector, "algorithm"), algorithm) != 0 ||
            decode_hex_field(vector, "key").length != BASE_KEY_BYTES)
            continue;
        struct base_key key;
        struct byte_buffer block = decode_hex_field(vector, "plaintext");
        base_set_key(&key, cipher, decode_hex_field(vector, "key").data);
        base_encrypt(&key, block.data, block.data);
        assert_field_equal(vector, "ciphertext", &block);
        base_decrypt(&key, block.data, block.data);
        assert_field_equal(vector, "plaintext", &block);
        checked++;
    }
    json_decref(file);
    return checked;
}

static void test_base_ciphers_pass_published_vectors(void **state) {
    (void)state;
    assert_true(check_published_vectors("crypto/tests/vectors/aes.json", "aes", &base_aes) > 1);
    assert_true(check_published_vectors("crypto/tests/vectors/aes.json", "aes", &base_aes_bytewise) > 1);
    assert_int_equal(check_published_vectors("crypto/study/tests/base-ciphers.json", "camellia", &base_camellia), 1);
    assert_int_equal(check_published_vectors("crypto/study/tests/base-ciphers.json", "misty1", &base_misty1), 2);
    assert_int_equal(check_published_vectors("crypto/study/tests/base-ciphers.json", "rc6", &base_rc6), 2);
}

static void libgcrypt_encrypt(int algorithm, int mode, const struct byte_buffer *secret, uint8_t *data, size_t length) {
    gcry_cipher_hd_t handle;
    assert_int_equal(gcry_cipher_open(&handle, algorithm, mode, 0), 0);
    assert_int_equal(gcry_cipher_setkey(handle, secret->data, secret->length), 0);
    assert_int_equal(gcry_cipher_encrypt(handle, data, length, NULL, 0), 0);
    gcry_cipher_close(handle);
}

/* A single published vector covers only part of Camellia's S-box. */
static void test_camellia_and_rc4_match_libgcrypt(void **state) {
    (void)state;
    for (int trial = 0; trial < 100; trial++) {
        struct byte_buffer secret = generate_random_bytes(BASE_KEY_BYTES), expected = generate_random_bytes(16), actual;
        struct base_key key;
        base_set_key(&key, &base_camellia, secret.data);
        base_encrypt(&key, expected.data, actual.data);
        libgcrypt_encrypt(GCRY_CIPHER_CAMELLIA128, GCRY_CIPHER_MODE_ECB, &secret, expected.data, 16);
        assert_memory_equal(actual.data, expected.data, 16);

        uint8_t stream[ELASTIC_DROPPED_BYTES + MAX_MESSAGE_BYTES] = {0};
        struct rc4 rc4;
        rc4_init(&rc4, secret.data, ELASTIC_DROPPED_BYTES);
        rc4_generate(&rc4, actual.data, MAX_MESSAGE_BYTES);
        libgcrypt_encrypt(GCRY_CIPHER_ARCFOUR, GCRY_CIPHER_MODE_STREAM, &secret, stream, sizeof stream);
        assert_memory_equal(actual.data, stream + ELASTIC_DROPPED_BYTES, MAX_MESSAGE_BYTES);
    }
}

static void run_model_vector(const json_t *vector, const struct base_cipher *cipher, enum elastic_direction direction,
                             struct byte_buffer *text) {
    unsigned size = (unsigned)json_integer_value(json_object_get(vector, "size"));
    struct byte_buffer secret = decode_hex_field(vector, "key");
    if (strcmp(get_string_field(vector, "mode"), "block") == 0) {
        struct elastic_key key;
        assert_true(
            elastic_set_key(&key, (struct elastic_params){.cipher = cipher, .bits = size}, secret.data, &error));
        text->data[text->length - 1] |= (uint8_t)((1 << -size % 8) - 1); /* Unused bits must be ignored. */
        (direction == ELASTIC_ENCRYPT ? elastic_encrypt : elastic_decrypt)(&key, text->data, text->data);
        return;
    }
    elastic_keyring_init(&keyring, cipher, secret.data);
    if (strcmp(get_string_field(vector, "mode"), "ecb") == 0)
        assert_true(elastic_run_ecb(&keyring, direction, text->data, text->length, &error));
    else
        assert_true(elastic_run_chaining(&keyring, direction, size, text->data, text->length, &error));
}

static void test_all_lengths_and_modes_match_python_model(void **state) {
    (void)state;
    /* NOLINTNEXTLINE(bugprone-command-processor): a fixed command */
    FILE *model = popen("python3 crypto/study/model.py", "r");
    if (model == NULL)
        abort();
    json_t *file = json_loadf(model, 0, NULL), *vector;
    assert_int_equal(pclose(model), 0);
    for (size_t i = 0; i < BASE_CIPHER_COUNT; i++) {
        size_t index, checked = 0;
        json_array_foreach(json_object_get(file, "vectors"), index, vector) {
            if (strcmp(get_string_field(vector, "algorithm"), base_ciphers[i]->name) != 0)
                continue;
            struct byte_buffer text = decode_hex_field(vector, "plaintext");
            run_model_vector(vector, base_ciphers[i], ELASTIC_ENCRYPT, &text);
            assert_field_equal(vector, "ciphertext", &text);
            run_model_vector(vector, base_ciphers[i], ELASTIC_DECRYPT, &text);
            assert_field_equal(vector, "plaintext", &text);
            checked++;
        }
        assert_true(checked > base_ciphers[i]->block_bits + 1);
    }
    json_decref(file);
}

static bool is_about_half(unsigned count, unsigned trial_count) {
    return fabs(count - trial_count / 2.0) <= SIGMAS * sqrt(trial_count) / 2;
}

/* Whether each input bit flips about half of the output, and each output bit flips about half of the time. */
static bool has_avalanche_effect(struct elastic_params params, enum elastic_direction direction) {
    void (*run)(const struct elastic_key *, const uint8_t *, uint8_t *) =
        direction == ELASTIC_ENCRYPT ? elastic_encrypt : elastic_decrypt;
    unsigned by_input[8 * ELASTIC_MAX_BLOCK_BYTES] = {0}, by_output[8 * ELASTIC_MAX_BLOCK_BYTES] = {0};
    for (int trial = 0; trial < AVALANCHE_TRIALS; trial++) {
        struct elastic_key key;
        assert_true(elastic_set_key(&key, params, generate_random_bytes(BASE_KEY_BYTES).data, &error));
        uint8_t in[ELASTIC_MAX_BLOCK_BYTES], before[ELASTIC_MAX_BLOCK_BYTES], after[ELASTIC_MAX_BLOCK_BYTES];
        prng_fill(&prng, in, sizeof in);
        for (unsigned flipped = 0; flipped < params.bits; flipped++) {
            run(&key, in, before);
            in[flipped / 8] ^= (uint8_t)(0x80 >> flipped % 8);
            run(&key, in, after);
            for (unsigned offset = 0; offset < elastic_get_block_bytes(params); offset++)
                for (unsigned changed = before[offset] ^ after[offset]; changed != 0; changed &= changed - 1) {
                    by_input[flipped]++;
                    by_output[8 * offset + 7 - (unsigned)__builtin_ctz(changed)]++;
                }
        }
    }
    bool is_balanced = true;
    for (unsigned bit = 0; bit < params.bits; bit++)
        is_balanced &= is_about_half(by_input[bit], AVALANCHE_TRIALS * params.bits) &&
                       is_about_half(by_output[bit], AVALANCHE_TRIALS * params.bits);
    return is_balanced;
}

static void test_avalanche_effect_holds_at_every_block_size(void **state) {
    (void)state;
    for (size_t i = 0; i < BASE_CIPHER_COUNT; i++) {
        struct elastic_params params = {.cipher = base_ciphers[i]};
        for (params.bits = params.cipher->block_bits; params.bits <= 2 * params.cipher->block_bits; params.bits++)
            if (!has_avalanche_effect(params, ELASTIC_ENCRYPT) || !has_avalanche_effect(params, ELASTIC_DECRYPT))
                fail_msg("no avalanche in elastic %s at %u bits", params.cipher->name, params.bits);
    }
    assert_false(has_avalanche_effect((struct elastic_params){&base_aes, 171, .omitted_rounds = 12}, ELASTIC_ENCRYPT));
}

static void test_expanded_keys_have_documented_sizes(void **state) {
    (void)state;
    static const size_t expected[BASE_CIPHER_COUNT][3] = {
        {180, 208, 676}, {340, 399, 980}, {196, 246, 444}, {276, 331, 692}};
    for (size_t i = 0; i < BASE_CIPHER_COUNT; i++) {
        unsigned b = base_ciphers[i]->block_bits, bits[] = {b, b + 8, 2 * b};
        for (size_t j = 0; j < COUNT_OF(bits); j++)
            assert_int_equal(elastic_get_key_bytes((struct elastic_params){base_ciphers[i], bits[j]}), expected[i][j]);
    }
}

static void test_both_modes_round_trip_at_every_length(void **state) {
    (void)state;
    for (size_t i = 0; i < BASE_CIPHER_COUNT; i++) {
        elastic_keyring_init(&keyring, base_ciphers[i], generate_random_bytes(BASE_KEY_BYTES).data);
        for (size_t length = keyring.block_bytes; length < MAX_MESSAGE_BYTES; length++) {
            struct byte_buffer plaintext = generate_random_bytes(length), text = plaintext;
            size_t carry = 1 + prng_next_below(&prng, keyring.block_bytes);
            assert_true(elastic_run_ecb(&keyring, ELASTIC_ENCRYPT, text.data, length, &error));
            assert_true(elastic_run_chaining(&keyring, ELASTIC_ENCRYPT, carry, text.data, length, &error));
            assert_memory_not_equal(text.data, plaintext.data, length);
            assert_int_equal(text.data[length], 0);
            assert_true(elastic_run_chaining(&keyring, ELASTIC_DECRYPT, carry, text.data, length, &error));
            assert_true(elastic_run_ecb(&keyring, ELASTIC_DECRYPT, text.data, length, &error));
            assert_memory_equal(text.data, plaintext.data, MAX_MESSAGE_BYTES);
        }
    }
}

static void test_out_of_range_lengths_report_limits(void **state) {
    (void)state;
    struct byte_buffer text = {0};
    struct elastic_key key;
    assert_false(elastic_set_key(&key, (struct elastic_params){&base_misty1, 63}, text.data, &error));
    assert_false(elastic_set_key(&key, (struct elastic_params){&base_misty1, 129}, text.data, &error));
    assert_string_equal(error.text, "elastic misty1 takes blocks of 64 to 128 bits, not 129");
    assert_false(elastic_set_key(&key, (struct elastic_params){&base_misty1, 64, 4}, text.data, &error));
    elastic_keyring_init(&keyring, &base_aes, text.data);
    assert_false(elastic_run_ecb(&keyring, ELASTIC_ENCRYPT, text.data, 0, &error));
    assert_false(elastic_run_chaining(&keyring, ELASTIC_ENCRYPT, 8, text.data, 15, &error));
    assert_contains(error.text, "15 bytes is too short for elastic aes; it needs at least one block of 16");
    assert_false(elastic_run_chaining(&keyring, ELASTIC_ENCRYPT, 17, text.data, 64, &error));
    assert_contains(error.text, "1 to 16 bytes");
    assert_true(sodium_is_zero(text.data, MAX_MESSAGE_BYTES));
}

static void test_wrapped_ciphers_round_trip_and_depend_on_extra_bytes(void **state) {
    (void)state;
    for (enum wrapped_kind kind = WRAPPED_BELLARE_ROGAWAY; kind <= WRAPPED_PATEL; kind++) {
        for (size_t i = 0; i < BASE_CIPHER_COUNT; i++) {
            struct wrapped_key key;
            wrapped_set_key(&key, kind, base_ciphers[i], generate_random_bytes(WRAPPED_KEY_BYTES).data);
            size_t block = base_get_block_bytes(base_ciphers[i]);
            for (size_t extra_bytes = 1; extra_bytes <= block; extra_bytes++) {
                struct byte_buffer plaintext = generate_random_bytes(block + extra_bytes), text = plaintext,
                                   other = plaintext;
                other.data[0] ^= 1;
                wrapped_encrypt(&key, text.data, extra_bytes);
                wrapped_encrypt(&key, other.data, extra_bytes);
                assert_memory_not_equal(text.data + extra_bytes, other.data + extra_bytes, block);
                wrapped_decrypt(&key, text.data, extra_bytes);
                assert_memory_equal(text.data, plaintext.data, MAX_MESSAGE_BYTES);
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_base_ciphers_pass_published_vectors),
        cmocka_unit_test(test_camellia_and_rc4_match_libgcrypt),
        cmocka_unit_test(test_all_lengths_and_modes_match_python_model),
        cmocka_unit_test(test_avalanche_effect_holds_at_every_block_size),
        cmocka_unit_test(test_expanded_keys_have_documented_sizes),
        cmocka_unit_test(test_both_modes_round_trip_at_every_length),
        cmocka_unit_test(test_out_of_range_lengths_report_limits),
        cmocka_unit_test(test_wrapped_ciphers_round_trip_and_depend_on_extra_bytes),
    };
    return sodium_init() < 0 || gcry_check_version(NULL) == NULL || cmocka_run_group_tests(tests, NULL, NULL);
}

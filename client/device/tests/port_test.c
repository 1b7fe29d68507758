/* Conformance tests for a port of the cryptographic primitives. Link this file with your own port to test it. */
#include <sodium.h>
#include <string.h>

#include "client/device/throng_device.h"
#include "common/testing.h"

#ifdef PORT_IS_PSA
#include <psa/crypto.h>
#endif

static uint8_t *decode_hex(const char *hex, uint8_t bytes[32]) {
    assert_int_equal(sodium_hex2bin(bytes, 32, hex, 64, NULL, NULL, NULL), 0);
    return bytes;
}

/* RFC 7748, section 6.1. Alice's secret is not clamped. */
static void x25519_matches_rfc_vectors_and_rejects_low_order_points(void **state) {
    (void)state;
    uint8_t secret[32], point[32] = {9}, result[32], expected[32];
    decode_hex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a", secret);
    assert_true(throng_device_x25519(result, secret, point));
    assert_memory_equal(result,
                        decode_hex("8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a", expected), 32);
    decode_hex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f", point);
    assert_true(throng_device_x25519(result, secret, point));
    assert_memory_equal(result,
                        decode_hex("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742", expected), 32);
    assert_false(throng_device_x25519(result, secret, (const uint8_t[32]){0}));
    assert_false(throng_device_x25519(result, secret, (const uint8_t[32]){1}));
}

static void hashes_accept_multiple_parts_and_overlapping_output(void **state) {
    (void)state;
    uint8_t text[100], expected[32], key[32] = {1, 2, 3};
    memset(text, 'x', sizeof text);
    const struct throng_device_bytes parts[] = {{text, 33}, {text + 33, 0}, {text + 33, 67}};
    crypto_auth_hmacsha256(expected, text, sizeof text, key);
    assert_true(throng_device_hmac_sha256(key, key, parts, 3));
    assert_memory_equal(key, expected, 32);
    crypto_hash_sha256(expected, text, sizeof text);
    assert_true(throng_device_sha256(text, parts, 3));
    assert_memory_equal(text, expected, 32);
}

static void aead_works_in_place_and_detects_tampering(void **state) {
    (void)state;
    const uint8_t key[32] = {7}, nonce[12] = {[11] = 1}, plaintext[130] = {'a', [129] = 'z'};
    uint8_t text[sizeof plaintext + 16], expected[sizeof text];
    for (size_t size = 0; size <= sizeof plaintext; size += 13) {
        struct throng_device_bytes associated = {size % 2 ? key : NULL, size % 2 ? 16 : 0};
        crypto_aead_chacha20poly1305_ietf_encrypt(expected, NULL, plaintext, size, associated.data, associated.size,
                                                  NULL, nonce, key);
        assert_true(throng_device_seal(key, nonce, associated, memcpy(text, plaintext, size), size));
        assert_memory_equal(text, expected, size + 16);
        assert_true(throng_device_open(key, nonce, associated, text, size));
        assert_memory_equal(text, plaintext, size);
        for (size_t offset = 0; offset < size + 16; offset++) {
            memcpy(text, expected, size + 16);
            text[offset] ^= 1;
            assert_false(throng_device_open(key, nonce, associated, text, size));
        }
    }
}

int main(void) {
#ifdef PORT_IS_PSA
    assert_int_equal(psa_crypto_init(), PSA_SUCCESS);
#endif
    assert_true(sodium_init() >= 0);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(x25519_matches_rfc_vectors_and_rejects_low_order_points),
        cmocka_unit_test(hashes_accept_multiple_parts_and_overlapping_output),
        cmocka_unit_test(aead_works_in_place_and_detects_tampering),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

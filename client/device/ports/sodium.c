/* The cryptographic primitives, implemented with libsodium for a host. Call sodium_init() first. */
#include <sodium.h>

#include "../throng_device.h"

bool throng_device_x25519(uint8_t result[32], const uint8_t secret[32], const uint8_t point[32]) {
    return crypto_scalarmult(result, secret, point) == 0;
}

bool throng_device_sha256(uint8_t result[32], const struct throng_device_bytes *parts, size_t count) {
    crypto_hash_sha256_state state;
    crypto_hash_sha256_init(&state);
    for (size_t i = 0; i < count; i++)
        crypto_hash_sha256_update(&state, parts[i].data, parts[i].size);
    return crypto_hash_sha256_final(&state, result) == 0;
}

bool throng_device_hmac_sha256(uint8_t result[32], const uint8_t key[32], const struct throng_device_bytes *parts,
                               size_t count) {
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256_init(&state, key, 32);
    for (size_t i = 0; i < count; i++)
        crypto_auth_hmacsha256_update(&state, parts[i].data, parts[i].size);
    return crypto_auth_hmacsha256_final(&state, result) == 0;
}

bool throng_device_seal(const uint8_t key[32], const uint8_t nonce[12], struct throng_device_bytes associated,
                        uint8_t *text, size_t size) {
    return crypto_aead_chacha20poly1305_ietf_encrypt(text, NULL, text, size, associated.data, associated.size, NULL,
                                                     nonce, key) == 0;
}

bool throng_device_open(const uint8_t key[32], const uint8_t nonce[12], struct throng_device_bytes associated,
                        uint8_t *text, size_t size) {
    return crypto_aead_chacha20poly1305_ietf_decrypt_detached(text, NULL, text, size, text + size, associated.data,
                                                              associated.size, nonce, key) == 0;
}

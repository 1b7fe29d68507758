#include "crypto/study/wrapped.h"

#include <sodium.h>

void wrapped_set_key(struct wrapped_key *key, enum wrapped_kind kind, const struct base_cipher *cipher,
                     const uint8_t secret[WRAPPED_KEY_BYTES]) {
    key->kind = kind;
    memcpy(key->hash_key, secret, BASE_KEY_BYTES);
    base_set_key(&key->mac_key, cipher, secret);
    base_set_key(&key->block_key, cipher, secret + BASE_KEY_BYTES);
    base_set_key(&key->counter_key, cipher, secret + 2 * BASE_KEY_BYTES);
}

static void xor_bytes(uint8_t *restrict destination, const uint8_t *restrict source, size_t length) {
    for (size_t i = 0; i < length; i++)
        destination[i] ^= source[i];
}

/* XORs a keyed digest of the first `extra_bytes` of `message` into the block that follows them. */
static void xor_digest(const struct wrapped_key *key, uint8_t *message, size_t extra_bytes) {
    uint8_t input[BASE_KEY_BYTES + BASE_MAX_BLOCK_BYTES] = {0}, digest[crypto_hash_sha256_BYTES];
    memcpy(input, key->hash_key, BASE_KEY_BYTES);
    memcpy(input + BASE_KEY_BYTES, message, extra_bytes);
    if (key->kind == WRAPPED_PATEL)
        crypto_hash_sha256(digest, input, BASE_KEY_BYTES + extra_bytes);
    else
        base_encrypt(&key->mac_key, input + BASE_KEY_BYTES, digest);
    xor_bytes(message + extra_bytes, digest, base_get_block_bytes(key->mac_key.cipher));
}

static void xor_keystream(const struct wrapped_key *key, uint8_t *message, size_t extra_bytes) {
    uint8_t keystream[BASE_MAX_BLOCK_BYTES];
    base_encrypt(&key->counter_key, message + extra_bytes, keystream);
    xor_bytes(message, keystream, extra_bytes);
}

void wrapped_encrypt(const struct wrapped_key *key, uint8_t *message, size_t extra_bytes) {
    uint8_t *block = message + extra_bytes;
    xor_digest(key, message, extra_bytes);
    if (key->kind == WRAPPED_BELLARE_ROGAWAY)
        base_encrypt(&key->mac_key, block, block);
    base_encrypt(&key->block_key, block, block);
    xor_keystream(key, message, extra_bytes);
}

void wrapped_decrypt(const struct wrapped_key *key, uint8_t *message, size_t extra_bytes) {
    uint8_t *block = message + extra_bytes;
    xor_keystream(key, message, extra_bytes);
    base_decrypt(&key->block_key, block, block);
    if (key->kind == WRAPPED_BELLARE_ROGAWAY)
        base_decrypt(&key->mac_key, block, block);
    xor_digest(key, message, extra_bytes);
}

#include "crypto/study/base.h"

const struct base_cipher *const base_ciphers[BASE_CIPHER_COUNT] = {&base_aes, &base_camellia, &base_misty1, &base_rc6};

void base_set_key(struct base_key *key, const struct base_cipher *cipher, const uint8_t secret[BASE_KEY_BYTES]) {
    key->cipher = cipher;
    memset(key->whitening, 0, sizeof key->whitening);
    cipher->expand_key(key, secret);
}

static bits128 load_block(const struct base_cipher *cipher, const uint8_t *in) {
    return cipher->block_bits == 128 ? bits_load(in) : bits_join(load_be64(in), 0);
}

static void store_block(const struct base_cipher *cipher, uint8_t *out, bits128 block) {
    if (cipher->block_bits == 128)
        bits_store(out, block);
    else
        store_be64(out, bits_get_high(block));
}

void base_encrypt(const struct base_key *key, const uint8_t *in, uint8_t *out) {
    const struct base_cipher *cipher = key->cipher;
    bits128 block = load_block(cipher, in) ^ key->whitening[0];
    for (unsigned i = 0; i < cipher->cycles; i++)
        block = cipher->encrypt_cycle(block, key->cycle_keys, i, cipher->cycles) ^ key->whitening[i + 1];
    store_block(cipher, out, block);
}

void base_decrypt(const struct base_key *key, const uint8_t *in, uint8_t *out) {
    const struct base_cipher *cipher = key->cipher;
    bits128 block = load_block(cipher, in);
    for (unsigned i = cipher->cycles; i-- > 0;)
        block = cipher->decrypt_cycle(block ^ key->whitening[i + 1], key->cycle_keys, i, cipher->cycles);
    store_block(cipher, out, block ^ key->whitening[0]);
}

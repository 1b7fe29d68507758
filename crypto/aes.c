#include "crypto/aes.h"

#include "crypto/gmac.h"

static const uint8_t zero_iv[AES_BLOCK_BYTES];

bool aes_init(struct aes_key *aes, const struct kernel *kernel, const uint8_t *key, size_t key_bytes) {
    if (key_bytes != AES128_KEY_BYTES && key_bytes != AES256_KEY_BYTES)
        return false;
    aes->kernel = kernel;
    aes->rounds = key_bytes == AES128_KEY_BYTES ? AES128_ROUNDS : AES256_ROUNDS;
    schedule_expand_both(kernel, key, aes->rounds, aes->schedule);
    return true;
}

void aess_init(struct aes_key *aes, const struct kernel *kernel, const uint8_t shared_key[SUITE_SHARED_STORED_BYTES],
               const uint8_t client_key[AESS_CLIENT_KEY_BYTES]) {
    static const size_t replaced_rounds[] = {AESS_K1_ROUND, AESS_K2_ROUND};
    aes->kernel = kernel;
    aes->rounds = AES256_ROUNDS;
    memcpy(aes->schedule, shared_key, AES_SCHEDULE_BYTES);
    for (size_t i = 0; i < COUNT_OF(replaced_rounds); i++) {
        const uint8_t *key = client_key + i * AES_BLOCK_BYTES;
        memcpy(aes->schedule + replaced_rounds[i] * AES_BLOCK_BYTES, key, AES_BLOCK_BYTES);
        kernel->invert(
            key, aes->schedule + schedule_get_inverse_index(AES256_ROUNDS, replaced_rounds[i]) * AES_BLOCK_BYTES, 1);
    }
}

void aes_encrypt_block(const struct aes_key *aes, const uint8_t in[AES_BLOCK_BYTES], uint8_t out[AES_BLOCK_BYTES]) {
    aes_cbc_encrypt(aes, zero_iv, in, out, 1);
}

void aes_decrypt_block(const struct aes_key *aes, const uint8_t in[AES_BLOCK_BYTES], uint8_t out[AES_BLOCK_BYTES]) {
    aes_cbc_decrypt(aes, zero_iv, in, out, 1);
}

void aes_cbc_encrypt(const struct aes_key *aes, const uint8_t iv[AES_BLOCK_BYTES], const uint8_t *in, uint8_t *out,
                     size_t block_count) {
    uint8_t chain[AES_BLOCK_BYTES];
    memcpy(chain, iv, sizeof chain);
    aes->kernel->cbc_encrypt(aes->schedule, aes->rounds, chain, in, out, block_count);
}

void aes_cbc_decrypt(const struct aes_key *aes, const uint8_t iv[AES_BLOCK_BYTES], const uint8_t *in, uint8_t *out,
                     size_t block_count) {
    aes->kernel->cbc_decrypt(aes->schedule, aes->rounds, iv, in, out, block_count);
}

void aes_compute_gmac(const struct aes_key *aes, const uint8_t nonce[GMAC_NONCE_BYTES], const uint8_t *data,
                      size_t data_bytes, uint8_t tag[AES_BLOCK_BYTES]) {
    struct gmac gmac;
    gmac_start(&gmac, aes->kernel, aes->schedule, aes->rounds, nonce);
    gmac_finish(&gmac, aes->kernel, data, data_bytes, tag);
}

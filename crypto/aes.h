/* AES-128, AES-256 and AESS, with CBC and GMAC, for use outside the record suites. All kernels produce identical
 * output. These functions leave key material in the aes_key and on the stack; the caller is responsible for wiping
 * it. */
#ifndef THRONG_CRYPTO_AES_H
#define THRONG_CRYPTO_AES_H

#include "common/bytes.h"
#include "crypto/suite.h"

enum {
    AES_BLOCK_BYTES = 16,
    AES128_KEY_BYTES = 16,
    AES256_KEY_BYTES = 32,
    AESS_CLIENT_KEY_BYTES = 32, /* K1, then K2 */
    AES128_ROUNDS = 10,
    AES256_ROUNDS = 14,
    AES_SCHEDULE_BYTES = 2 * AES256_ROUNDS * AES_BLOCK_BYTES,
    GMAC_NONCE_BYTES = 12,
};

struct aes_key {
    uint8_t schedule[AES_SCHEDULE_BYTES];
    const struct kernel *kernel;
    unsigned rounds;
};

/* Expands `key` into `aes` for use with `kernel`. Returns false unless `key_bytes` is 16 or 32. */
MUST_USE bool aes_init(struct aes_key *aes, const struct kernel *kernel, const uint8_t *key, size_t key_bytes);

/* Initializes `aes` for AESS: the key group's AES-256 schedule `shared_key` (from suite_store_shared_key), with K1 of
 * `client_key` as round key 5 and K2 as round key 10. */
void aess_init(struct aes_key *aes, const struct kernel *kernel, const uint8_t shared_key[SUITE_SHARED_STORED_BYTES],
               const uint8_t client_key[AESS_CLIENT_KEY_BYTES]);

/* Encrypts one block. `in` may equal `out`. */
void aes_encrypt_block(const struct aes_key *aes, const uint8_t in[AES_BLOCK_BYTES], uint8_t out[AES_BLOCK_BYTES]);

/* Decrypts one block. `in` may equal `out`. */
void aes_decrypt_block(const struct aes_key *aes, const uint8_t in[AES_BLOCK_BYTES], uint8_t out[AES_BLOCK_BYTES]);

/* Encrypts `block_count` blocks in CBC mode, without padding. `in` may equal `out`. */
void aes_cbc_encrypt(const struct aes_key *aes, const uint8_t iv[AES_BLOCK_BYTES], const uint8_t *in, uint8_t *out,
                     size_t block_count);

/* Decrypts `block_count` blocks in CBC mode. `in` may equal `out`. */
void aes_cbc_decrypt(const struct aes_key *aes, const uint8_t iv[AES_BLOCK_BYTES], const uint8_t *in, uint8_t *out,
                     size_t block_count);

/* Writes the GMAC of `data` under `nonce` to `tag`. */
void aes_compute_gmac(const struct aes_key *aes, const uint8_t nonce[GMAC_NONCE_BYTES], const uint8_t *data,
                      size_t data_bytes, uint8_t tag[AES_BLOCK_BYTES]);

#endif

/* The earlier variable-length ciphers with which elastic ciphers are compared. Both wrap an unmodified block cipher:
 * they compress the message into one block, encrypt that, and use the result as the counter for the remaining bytes.
 * This implementation handles one to two blocks, in place, and one length per key. For study only; never use it for
 * traffic. */
#ifndef THRONG_CRYPTO_STUDY_WRAPPED_H
#define THRONG_CRYPTO_STUDY_WRAPPED_H

#include "crypto/study/base.h"

enum wrapped_kind {
    WRAPPED_BELLARE_ROGAWAY, /* compresses with CBC-MAC: four cipher calls */
    WRAPPED_PATEL,           /* compresses with SHA-256: two cipher calls and a hash */
};

enum { WRAPPED_KEY_BYTES = 3 * BASE_KEY_BYTES };

struct wrapped_key {
    enum wrapped_kind kind;
    uint8_t hash_key[BASE_KEY_BYTES];
    struct base_key mac_key, block_key, counter_key;
};

/* Initializes `key` from `secret`, which is three concatenated keys for `cipher`. */
void wrapped_set_key(struct wrapped_key *key, enum wrapped_kind kind, const struct base_cipher *cipher,
                     const uint8_t secret[WRAPPED_KEY_BYTES]);

/* Encrypts `message` in place. Its length is one block plus `extra_bytes`, which is at most one block. */
void wrapped_encrypt(const struct wrapped_key *key, uint8_t *message, size_t extra_bytes);

/* Decrypts `message` in place; the inverse of wrapped_encrypt. */
void wrapped_decrypt(const struct wrapped_key *key, uint8_t *message, size_t extra_bytes);

#endif

/* Phelix, as defined by its authors' known-answer tests. Reusing a nonce with a key allows key recovery. */
#ifndef THRONG_CRYPTO_PHELIX_H
#define THRONG_CRYPTO_PHELIX_H

#include "common/bytes.h"
#include "crypto/aead.h"

enum { PHELIX_MAX_KEY_BYTES = 32, PHELIX_NONCE_BYTES = 16 };

struct phelix_key {
    uint8_t working_key[PHELIX_MAX_KEY_BYTES]; /* the key after mixing, as little-endian words */
    uint32_t key_bytes;
};

/* Mixes `key` into `phelix`. Returns false if `key_bytes` exceeds 32. The caller must wipe *phelix after use. */
bool phelix_init(struct phelix_key *phelix, const uint8_t *key, size_t key_bytes);

/* Encrypts `message` and writes its tag. The nonce has 16 bytes. The keystream depends on the tag length, so a short
 * tag is not a prefix of a longer one. */
enum aead_result phelix_seal(const struct phelix_key *phelix, const struct aead_message *message);

/* Decrypts `message` and verifies its tag. Zeroes the output on AEAD_AUTH_FAILED. */
MUST_USE enum aead_result phelix_open(const struct phelix_key *phelix, const struct aead_message *message);

#endif

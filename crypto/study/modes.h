/* AES-256 in ten modes of operation, all from libgcrypt, behind one seal and open interface. For study only; never use
 * it for traffic. */
#ifndef THRONG_CRYPTO_STUDY_MODES_H
#define THRONG_CRYPTO_STUDY_MODES_H

#include <gcrypt.h>

#include "common/bytes.h"
#include "common/error.h"

enum mode_id {
    MODE_ECB,
    MODE_CBC,
    MODE_CFB,
    MODE_OFB,
    MODE_CTR,
    MODE_CCM,
    MODE_GCM,
    MODE_EAX,
    MODE_SIV,
    MODE_OCB,
    MODE_COUNT
};

enum {
    MODE_BLOCK_BYTES = 16,
    MODE_TAG_BYTES = 16,
    MODE_MAX_NONCE_BYTES = 16,
    MODE_MAX_KEY_BYTES = 64, /* SIV uses two keys */
};

struct mode {
    const char *name;
    size_t nonce_bytes; /* nonce or IV length */
    int libgcrypt_id;
    bool needs_padding, has_tag;
};

extern const struct mode modes[MODE_COUNT];

/* The nonce and tag that accompany a ciphertext. */
struct mode_metadata {
    uint8_t nonce[MODE_MAX_NONCE_BYTES], tag[MODE_TAG_BYTES];
    bool omit_nonce; /* for SIV, whose nonce is optional */
};

struct mode_key {
    enum mode_id id;
    gcry_cipher_hd_t handle;
};

/* Initializes libgcrypt and returns its version. Call it before any other function of this module. */
const char *modes_init(void);

/* Creates a cipher handle in `key` for mode `id`. Returns false and sets `error` on failure. Call mode_clear afterwards
 * in either case. */
MUST_USE bool mode_set_key(struct mode_key *key, enum mode_id id, const uint8_t secret[MODE_MAX_KEY_BYTES],
                           struct error *error);

/* Closes the cipher handle of `key`. */
void mode_clear(struct mode_key *key);

/* Encrypts a whole message, without padding or associated data, and stores any tag in `metadata`. Returns libgcrypt's
 * error code, or 0. */
MUST_USE gcry_error_t mode_seal(const struct mode_key *key, struct mode_metadata *metadata, const uint8_t *in,
                                uint8_t *out, size_t length);

/* Decrypts a whole message and verifies any tag. Returns libgcrypt's error code, or 0. After a failure, `out` holds
 * whatever libgcrypt left there. */
MUST_USE gcry_error_t mode_open(const struct mode_key *key, const struct mode_metadata *metadata, const uint8_t *in,
                                uint8_t *out, size_t length);

/* Encrypts as mode_seal does, but one block at a time and without declaring the message length in advance. */
MUST_USE gcry_error_t mode_seal_streaming(const struct mode_key *key, struct mode_metadata *metadata, const uint8_t *in,
                                          uint8_t *out, size_t block_count);

#endif

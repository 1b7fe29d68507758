/* The single-message AEAD interface of Phelix and CLOC. */
#ifndef THRONG_CRYPTO_AEAD_H
#define THRONG_CRYPTO_AEAD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { AEAD_MAX_TAG_BYTES = 16 };

struct aead_message {
    const uint8_t *nonce;
    size_t nonce_bytes;
    const uint8_t *associated_data; /* authenticated but not encrypted */
    size_t associated_data_bytes;
    const uint8_t *in;
    uint8_t *out; /* may equal `in` */
    size_t bytes;
    uint8_t *tag;     /* output when sealing, input when opening */
    size_t tag_bytes; /* 1 to 16; must be constant for a given key */
};

enum aead_result {
    AEAD_OK,
    AEAD_AUTH_FAILED, /* tag mismatch; `out` has been zeroed */
    AEAD_BAD_LENGTH,  /* unsupported nonce or tag length; nothing was written */
};

static inline bool aead_is_tag_length_valid(const struct aead_message *message) {
    return message->tag_bytes >= 1 && message->tag_bytes <= AEAD_MAX_TAG_BYTES;
}

#endif

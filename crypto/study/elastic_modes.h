/* Elastic ECB and Elastic Chaining, for byte-aligned messages of at least one base block. Both work in place and
 * preserve the length. Neither authenticates. For study only; never use them for traffic. */
#ifndef THRONG_CRYPTO_STUDY_ELASTIC_MODES_H
#define THRONG_CRYPTO_STUDY_ELASTIC_MODES_H

#include "crypto/study/elastic.h"
#include "crypto/study/rc4.h"

enum elastic_direction { ELASTIC_ENCRYPT, ELASTIC_DECRYPT };

/* One secret, expanded for every byte-aligned block size. */
struct elastic_keyring {
    size_t block_bytes; /* of the base cipher */
    struct elastic_key by_extra_bytes[BASE_MAX_BLOCK_BYTES + 1];
    struct rc4 length_generator; /* initial state of Elastic ECB's block length generator */
};

/* Expands `secret` into `keyring` for every byte-aligned block size of elastic `cipher`. */
void elastic_keyring_init(struct elastic_keyring *keyring, const struct base_cipher *cipher,
                          const uint8_t secret[BASE_KEY_BYTES]);

/* Returns the length of Elastic ECB's next block. `bytes_left` must be at least one base block. `length_generator`
 * starts as a copy of the keyring's. */
size_t elastic_ecb_next_length(const struct elastic_keyring *keyring, struct rc4 *length_generator, size_t bytes_left);

/* Returns false and sets `error` if `length` is less than one base block. Both modes then fail without modifying the
 * message. */
MUST_USE bool elastic_check_length(const struct elastic_keyring *keyring, size_t length, struct error *error);

/* Encrypts or decrypts `message` in place with Elastic ECB. Returns false and sets `error` if it is too short. */
MUST_USE bool elastic_run_ecb(const struct elastic_keyring *keyring, enum elastic_direction direction, uint8_t *message,
                              size_t length, struct error *error);

/* Encrypts or decrypts `message` in place with Elastic Chaining. Each block passes its last `carry_bytes` (from 1 to
 * one base block) to the next. For an IV, prepend that many random bytes to the message. Returns false and sets `error`
 * if a length is invalid. */
MUST_USE bool elastic_run_chaining(const struct elastic_keyring *keyring, enum elastic_direction direction,
                                   size_t carry_bytes, uint8_t *message, size_t length, struct error *error);

#endif

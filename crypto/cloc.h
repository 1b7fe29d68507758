/* CLOC as published at FSE 2014, over AES. (CAESAR's versions 2 and 3 pad the nonce differently.) */
#ifndef THRONG_CRYPTO_CLOC_H
#define THRONG_CRYPTO_CLOC_H

#include "crypto/aead.h"
#include "crypto/aes.h"

enum { CLOC_MAX_NONCE_BYTES = 15 };
enum { CLOC_TOP_BIT = 0x80 }; /* high bit of a block's first byte; also the first padding byte */

/* Encrypts `message` and writes its tag. The nonce has 1 to 15 bytes and must never be reused with a key. */
enum aead_result cloc_seal(const struct aes_key *aes, const struct aead_message *message);

/* Decrypts `message` and verifies its tag. Zeroes the output on AEAD_AUTH_FAILED. */
MUST_USE enum aead_result cloc_open(const struct aes_key *aes, const struct aead_message *message);

#endif

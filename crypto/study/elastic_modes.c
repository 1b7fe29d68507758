#include "crypto/study/elastic_modes.h"

#include <stdlib.h>

void elastic_keyring_init(struct elastic_keyring *keyring, const struct base_cipher *cipher,
                          const uint8_t secret[BASE_KEY_BYTES]) {
    keyring->block_bytes = base_get_block_bytes(cipher);
    for (unsigned extra_bytes = 0; extra_bytes <= keyring->block_bytes; extra_bytes++) {
        struct elastic_params params = {.cipher = cipher, .bits = cipher->block_bits + 8 * extra_bytes};
        if (!elastic_set_key(&keyring->by_extra_bytes[extra_bytes], params, secret, &(struct error){0}))
            abort(); /* Unreachable: all of these parameters are valid. */
    }
    /* Skip past every expanded key, so that the block lengths, which may be observable, leak no key byte. */
    rc4_init(&keyring->length_generator, secret, ELASTIC_DROPPED_BYTES + ELASTIC_MAX_KEY_BYTES);
}

bool elastic_check_length(const struct elastic_keyring *keyring, size_t length, struct error *error) {
    return length >= keyring->block_bytes ||
           error_set(error, "a message of %zu bytes is too short for elastic %s; it needs at least one block of %zu",
                     length, keyring->by_extra_bytes[0].params.cipher->name, keyring->block_bytes);
}

static void crypt_block(const struct elastic_keyring *keyring, enum elastic_direction direction, uint8_t *block,
                        size_t length) {
    const struct elastic_key *key = &keyring->by_extra_bytes[length - keyring->block_bytes];
    (direction == ELASTIC_ENCRYPT ? elastic_encrypt : elastic_decrypt)(key, block, block);
}

size_t elastic_ecb_next_length(const struct elastic_keyring *keyring, struct rc4 *length_generator, size_t bytes_left) {
    size_t block = keyring->block_bytes, choices = block + 1;
    if (bytes_left <= 2 * block)
        return bytes_left;
    uint8_t random_byte;
    do
        rc4_generate(length_generator, &random_byte, 1);
    while (random_byte >= 256 - 256 % choices); /* Rejection sampling avoids modulo bias. */
    return MIN(block + random_byte % choices, bytes_left - block);
}

bool elastic_run_ecb(const struct elastic_keyring *keyring, enum elastic_direction direction, uint8_t *message,
                     size_t length, struct error *error) {
    if (!elastic_check_length(keyring, length, error))
        return false;
    struct rc4 length_generator = keyring->length_generator;
    for (size_t offset = 0, block; offset < length; offset += block) {
        block = elastic_ecb_next_length(keyring, &length_generator, length - offset);
        crypt_block(keyring, direction, message + offset, block);
    }
    return true;
}

bool elastic_run_chaining(const struct elastic_keyring *keyring, enum elastic_direction direction, size_t carry_bytes,
                          uint8_t *message, size_t length, struct error *error) {
    size_t block = keyring->block_bytes;
    if (carry_bytes == 0 || carry_bytes > block)
        return error_set(error, "Elastic Chaining carries 1 to %zu bytes, not %zu", block, carry_bytes);
    if (!elastic_check_length(keyring, length, error))
        return false;
    /* In place, consecutive blocks overlap by `carry_bytes`. Decryption starts from the last block. */
    size_t count = length / block;
    for (size_t step = 0; step < count; step++) {
        size_t i = direction == ELASTIC_ENCRYPT ? step : count - 1 - step;
        crypt_block(keyring, direction, message + i * block, block + (i + 1 < count ? carry_bytes : length % block));
    }
    return true;
}

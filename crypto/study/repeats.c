#include "crypto/study/repeats.h"

#include <stdlib.h>

#include "crypto/study/elastic_modes.h"

enum { BLOCK_BYTES = 16, CARRY_BYTES = 8 };

struct span {
    const uint8_t *start;
    size_t length;
};

static int compare_spans(const void *first, const void *second) {
    const struct span *a = first, *b = second;
    return a->length != b->length ? (int)a->length - (int)b->length : memcmp(a->start, b->start, a->length);
}

static bool encrypt_in_place(enum repeats_mode mode, const struct elastic_keyring *keyring, const uint8_t *secret,
                             uint8_t *text, size_t length, struct error *error) {
    if (mode == REPEATS_ELASTIC_ECB)
        return elastic_run_ecb(keyring, ELASTIC_ENCRYPT, text, length, error);
    if (mode == REPEATS_ELASTIC_CHAINING)
        return elastic_run_chaining(keyring, ELASTIC_ENCRYPT, CARRY_BYTES, text, length, error);
    struct base_key key;
    base_set_key(&key, &base_aes, secret);
    for (size_t offset = 0; offset + BLOCK_BYTES <= length; offset += BLOCK_BYTES)
        base_encrypt(&key, text + offset, text + offset);
    return true;
}

static struct repeat_counts count_matches(enum repeats_mode mode, const struct elastic_keyring *keyring,
                                          const uint8_t *text, size_t length, struct span *spans) {
    struct repeat_counts counts = {0};
    struct rc4 length_generator = keyring->length_generator;
    for (size_t offset = 0, block_bytes; offset + BLOCK_BYTES <= length; offset += block_bytes) {
        block_bytes = mode == REPEATS_ELASTIC_ECB ? elastic_ecb_next_length(keyring, &length_generator, length - offset)
                                                  : BLOCK_BYTES;
        spans[counts.blocks++] = (struct span){text + offset, block_bytes};
    }
    qsort(spans, counts.blocks, sizeof *spans, compare_spans);
    for (size_t i = 1; i < counts.blocks; i++)
        counts.matches += compare_spans(&spans[i - 1], &spans[i]) == 0;
    return counts;
}

bool repeats_count_blocks(enum repeats_mode mode, const uint8_t secret[BASE_KEY_BYTES], const uint8_t *plaintext,
                          size_t length, struct repeat_counts *counts, struct error *error) {
    struct elastic_keyring keyring;
    elastic_keyring_init(&keyring, &base_aes, secret);
    if (!elastic_check_length(&keyring, length, error))
        return false;
    uint8_t *copy = malloc(length);
    struct span *spans = calloc(length / BLOCK_BYTES, sizeof *spans);
    bool succeeded = copy != NULL && spans != NULL
                         ? encrypt_in_place(mode, &keyring, secret, memcpy(copy, plaintext, length), length, error)
                         : error_set(error, "out of memory encrypting %zu bytes; use a smaller input", length);
    if (succeeded)
        *counts = count_matches(mode, &keyring, copy, length, spans);
    free(spans);
    free(copy);
    return succeeded;
}

#include "crypto/study/properties.h"

#include <sodium.h>

#include "common/prng.h"

enum {
    MESSAGE_BYTES = PROPERTIES_BLOCKS * MODE_BLOCK_BYTES,
    FLIPPED_OFFSET = PROPERTIES_FLIPPED_BLOCK * MODE_BLOCK_BYTES,
    BLOCK_BITS = 8 * MODE_BLOCK_BYTES,
};

struct sealed_message {
    struct mode_metadata metadata;
    uint8_t ciphertext[MESSAGE_BYTES];
};

/* A message of identical blocks, and its encryption. */
struct experiment {
    struct mode_key key;
    uint8_t plaintext[MESSAGE_BYTES];
    struct sealed_message sealed;
    gcry_error_t unexpected_error; /* first error from a call that should succeed */
};

static void seal_message(struct experiment *experiment, const uint8_t *plaintext, struct sealed_message *sealed) {
    if (experiment->unexpected_error == 0)
        experiment->unexpected_error =
            mode_seal(&experiment->key, &sealed->metadata, plaintext, sealed->ciphertext, MESSAGE_BYTES);
}

static bool try_open(const struct experiment *experiment, const struct sealed_message *sealed,
                     uint8_t out[MESSAGE_BYTES]) {
    return mode_open(&experiment->key, &sealed->metadata, sealed->ciphertext, out, MESSAGE_BYTES) == 0;
}

static bool begin_experiment(struct experiment *experiment, enum mode_id id, bool omit_nonce, struct error *error) {
    struct prng prng = {id};
    uint8_t secret[MODE_MAX_KEY_BYTES], opened[MESSAGE_BYTES];
    *experiment = (struct experiment){.sealed.metadata.omit_nonce = omit_nonce};
    prng_fill(&prng, secret, sizeof secret);
    prng_fill(&prng, experiment->sealed.metadata.nonce, MODE_MAX_NONCE_BYTES);
    for (size_t i = 0; i < MESSAGE_BYTES; i++)
        experiment->plaintext[i] = (uint8_t)('a' + i % MODE_BLOCK_BYTES);
    if (!mode_set_key(&experiment->key, id, secret, error)) {
        mode_clear(&experiment->key);
        return false;
    }
    seal_message(experiment, experiment->plaintext, &experiment->sealed);
    if (experiment->unexpected_error == 0 && (!try_open(experiment, &experiment->sealed, opened) ||
                                              memcmp(opened, experiment->plaintext, MESSAGE_BYTES) != 0))
        experiment->unexpected_error = gcry_error(GPG_ERR_DECRYPT_FAILED);
    return true;
}

static bool end_experiment(struct experiment *experiment, struct error *error) {
    mode_clear(&experiment->key);
    return experiment->unexpected_error == 0 ||
           error_set(error, "libgcrypt failed in %s: %s", modes[experiment->key.id].name,
                     gcry_strerror(experiment->unexpected_error));
}

static void flip_bit(uint8_t *bytes, size_t bit) {
    bytes[bit / 8] ^= (uint8_t)(0x80 >> bit % 8);
}

/* Returns the Hamming distance between block number `block` of `a` and of `b`. */
static unsigned count_differing_bits(const uint8_t *a, const uint8_t *b, size_t block) {
    unsigned count = 0;
    for (size_t i = block * MODE_BLOCK_BYTES; i < (block + 1) * MODE_BLOCK_BYTES; i++)
        count += (unsigned)__builtin_popcount(a[i] ^ b[i]);
    return count;
}

static bool is_nonce_independent(struct experiment *experiment) {
    struct sealed_message resealed = {.metadata = experiment->sealed.metadata};
    flip_bit(resealed.metadata.nonce, 0);
    seal_message(experiment, experiment->plaintext, &resealed);
    return memcmp(resealed.ciphertext, experiment->sealed.ciphertext, MESSAGE_BYTES) == 0;
}

static bool supports_streaming(const struct experiment *experiment) {
    struct sealed_message resealed = {.metadata = experiment->sealed.metadata};
    memset(resealed.metadata.tag, 0, MODE_TAG_BYTES);
    return mode_seal_streaming(&experiment->key, &resealed.metadata, experiment->plaintext, resealed.ciphertext,
                               PROPERTIES_BLOCKS) == 0 &&
           memcmp(&resealed, &experiment->sealed, sizeof resealed) == 0;
}

static bool needs_padding(const struct experiment *experiment) {
    struct sealed_message unaligned = experiment->sealed;
    return mode_seal(&experiment->key, &unaligned.metadata, experiment->plaintext, unaligned.ciphertext,
                     MODE_BLOCK_BYTES + 1) != 0;
}

static void measure_nonce_reuse(struct experiment *experiment, struct mode_properties *result) {
    uint8_t other[MESSAGE_BYTES];
    struct sealed_message second = {.metadata = experiment->sealed.metadata};
    memcpy(other, experiment->plaintext, MESSAGE_BYTES);
    flip_bit(other + FLIPPED_OFFSET, 0);
    seal_message(experiment, other, &second);
    for (size_t block = 0; block < PROPERTIES_BLOCKS; block++)
        result->equal_block_count += count_differing_bits(second.ciphertext, experiment->sealed.ciphertext, block) == 0;
    flip_bit(second.ciphertext + FLIPPED_OFFSET, 0);
    result->leaks_xor =
        count_differing_bits(second.ciphertext, experiment->sealed.ciphertext, PROPERTIES_FLIPPED_BLOCK) == 0;
}

static void measure_error_propagation(const struct experiment *experiment, struct mode_properties *result) {
    for (size_t bit = 0; bit < BLOCK_BITS; bit++) {
        struct sealed_message corrupt = experiment->sealed;
        uint8_t out[MESSAGE_BYTES] = {0};
        flip_bit(corrupt.ciphertext + FLIPPED_OFFSET, bit);
        result->wipes_output |= !try_open(experiment, &corrupt, out) && sodium_is_zero(out, MESSAGE_BYTES);
        for (size_t block = 0; block < PROPERTIES_BLOCKS; block++) {
            enum properties_region region = block == PROPERTIES_FLIPPED_BLOCK       ? PROPERTIES_SAME_BLOCK
                                            : block == PROPERTIES_FLIPPED_BLOCK + 1 ? PROPERTIES_NEXT_BLOCK
                                                                                    : PROPERTIES_OTHER_BLOCKS;
            result->bits_changed[region] +=
                count_differing_bits(out, experiment->plaintext, block) / (double)BLOCK_BITS;
        }
    }
}

/* Flips each bit of the `length` bytes at `bytes`, which lie within `sealed`, and counts the rejections in `result`. */
static void measure_tamper_detection(const struct experiment *experiment, struct sealed_message *sealed, uint8_t *bytes,
                                     size_t length, struct mode_properties *result) {
    for (size_t bit = 0; bit < 8 * length; bit++, result->tampered_count++) {
        uint8_t out[MESSAGE_BYTES];
        flip_bit(bytes, bit);
        result->detected_count += !try_open(experiment, sealed, out);
        flip_bit(bytes, bit);
    }
}

bool properties_measure(enum mode_id id, struct mode_properties *result, struct error *error) {
    struct experiment experiment;
    if (!begin_experiment(&experiment, id, false, error))
        return false;
    struct sealed_message sealed = experiment.sealed;
    *result = (struct mode_properties){
        .deterministic = is_nonce_independent(&experiment),
        .leaks_equal_blocks = memcmp(sealed.ciphertext, sealed.ciphertext + MODE_BLOCK_BYTES, MODE_BLOCK_BYTES) == 0,
    };
    measure_nonce_reuse(&experiment, result);
    measure_error_propagation(&experiment, result);
    measure_tamper_detection(&experiment, &sealed, sealed.ciphertext, MESSAGE_BYTES, result);
    measure_tamper_detection(&experiment, &sealed, sealed.metadata.nonce, modes[id].nonce_bytes, result);
    measure_tamper_detection(&experiment, &sealed, sealed.metadata.tag, modes[id].has_tag ? MODE_TAG_BYTES : 0, result);
    result->needs_padding = needs_padding(&experiment);
    result->supports_streaming = supports_streaming(&experiment);
    return end_experiment(&experiment, error);
}

bool properties_measure_siv_determinism(bool *is_deterministic, struct error *error) {
    struct experiment experiment;
    if (!begin_experiment(&experiment, MODE_SIV, true, error))
        return false;
    *is_deterministic = is_nonce_independent(&experiment);
    return end_experiment(&experiment, error);
}

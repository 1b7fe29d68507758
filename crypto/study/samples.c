#include "crypto/study/samples.h"

#include <stdlib.h>

enum { KEY_BITS = 8 * BASE_KEY_BYTES, SAMPLE_BITS = 8 * SAMPLE_BYTES };

const char *const sample_names[SAMPLE_KIND_COUNT] = {
    "key avalanche",
    "plaintext avalanche",
    "plaintext-ciphertext correlation",
    "CBC",
    "low-density plaintexts",
    "high-density plaintexts",
    "low-density keys",
    "high-density keys",
};

/* A block or a key, left-aligned. */
struct bit_string {
    uint8_t bytes[ELASTIC_MAX_BLOCK_BYTES];
};

struct sample_generator {
    struct sample_source source;
    struct base_key base;
    struct elastic_key elastic;
    struct prng *prng;
    uint8_t *out;
    size_t bits_written;
};

static struct bit_string generate_random_value(struct sample_generator *generator) {
    struct bit_string value;
    prng_fill(generator->prng, value.bytes, sizeof value.bytes);
    return value;
}

static struct bit_string flip_bit(struct bit_string value, unsigned bit) {
    value.bytes[bit / 8] ^= (uint8_t)(0x80 >> bit % 8);
    return value;
}

static struct bit_string xor_values(struct bit_string a, struct bit_string b) {
    for (size_t i = 0; i < sizeof a.bytes; i++)
        a.bytes[i] ^= b.bytes[i];
    return a;
}

static void set_key(struct sample_generator *generator, struct bit_string key) {
    if (generator->source.use_base_cipher)
        base_set_key(&generator->base, generator->source.params.cipher, key.bytes);
    else if (!elastic_set_key(&generator->elastic, generator->source.params, key.bytes, &(struct error){0}))
        abort();
}

static struct bit_string encrypt_block(const struct sample_generator *generator, struct bit_string block) {
    if (generator->source.use_base_cipher)
        base_encrypt(&generator->base, block.bytes, block.bytes);
    else
        elastic_encrypt(&generator->elastic, block.bytes, block.bytes);
    return block;
}

/* If `vary_key`, encrypts `fixed` under the key `varied`. Otherwise encrypts `varied` under the current key. */
static struct bit_string encrypt_varying(struct sample_generator *generator, bool vary_key, struct bit_string varied,
                                         struct bit_string fixed) {
    if (vary_key)
        set_key(generator, varied);
    return encrypt_block(generator, vary_key ? fixed : varied);
}

static bool is_full(const struct sample_generator *generator) {
    return generator->bits_written == SAMPLE_BITS;
}

static void append_block(struct sample_generator *generator, struct bit_string block) {
    for (unsigned bit = 0; bit < generator->source.params.bits && !is_full(generator); bit++, generator->bits_written++)
        generator->out[generator->bits_written / 8] |=
            (uint8_t)((block.bytes[bit / 8] << bit % 8 & 0x80) >> generator->bits_written % 8);
}

/* Appends the ciphertext difference caused by flipping each bit of a random key (if `vary_key`) or plaintext. The other
 * input is all zeros. */
static void generate_avalanche(struct sample_generator *generator, bool vary_key) {
    struct bit_string zero = {0};
    set_key(generator, zero);
    while (!is_full(generator)) {
        struct bit_string start = generate_random_value(generator),
                          baseline = encrypt_varying(generator, vary_key, start, zero);
        for (unsigned bit = 0; bit < (vary_key ? KEY_BITS : generator->source.params.bits); bit++)
            append_block(generator,
                         xor_values(baseline, encrypt_varying(generator, vary_key, flip_bit(start, bit), zero)));
    }
}

/* Appends the ciphertexts for keys (if `vary_key`) or plaintexts at Hamming distance 0, 1 and then 2 from all zeros, or
 * from all ones if `is_dense`. */
static void generate_density(struct sample_generator *generator, bool vary_key, bool is_dense) {
    struct bit_string start, fixed = generate_random_value(generator);
    unsigned bits = vary_key ? KEY_BITS : generator->source.params.bits;
    memset(start.bytes, is_dense ? 0xff : 0, sizeof start.bytes);
    set_key(generator, fixed);
    append_block(generator, encrypt_varying(generator, vary_key, start, fixed));
    for (unsigned i = 0; i < bits; i++)
        append_block(generator, encrypt_varying(generator, vary_key, flip_bit(start, i), fixed));
    for (unsigned i = 0; i < bits; i++)
        for (unsigned j = i + 1; j < bits && !is_full(generator); j++)
            append_block(generator, encrypt_varying(generator, vary_key, flip_bit(flip_bit(start, i), j), fixed));
}

/* Appends the XOR of random plaintexts with their ciphertexts. */
static void generate_correlation(struct sample_generator *generator) {
    set_key(generator, generate_random_value(generator));
    while (!is_full(generator)) {
        struct bit_string plaintext = generate_random_value(generator);
        append_block(generator, xor_values(plaintext, encrypt_block(generator, plaintext)));
    }
}

/* Appends the CBC encryption of zeros, with a zero IV. */
static void generate_cbc(struct sample_generator *generator) {
    set_key(generator, generate_random_value(generator));
    for (struct bit_string chain = {0}; !is_full(generator);)
        append_block(generator, chain = encrypt_block(generator, chain));
}

void sample_generate(struct sample_source source, enum sample_kind kind, struct prng *prng, uint8_t out[SAMPLE_BYTES]) {
    struct sample_generator generator = {.source = source, .prng = prng, .out = out};
    memset(out, 0, SAMPLE_BYTES);
    if (kind == SAMPLE_KEY_AVALANCHE || kind == SAMPLE_PLAINTEXT_AVALANCHE)
        generate_avalanche(&generator, kind == SAMPLE_KEY_AVALANCHE);
    else if (kind == SAMPLE_CORRELATION)
        generate_correlation(&generator);
    else if (kind == SAMPLE_CBC)
        generate_cbc(&generator);
    else
        generate_density(&generator, kind == SAMPLE_SPARSE_KEYS || kind == SAMPLE_DENSE_KEYS,
                         kind == SAMPLE_DENSE_PLAINTEXTS || kind == SAMPLE_DENSE_KEYS);
}

#include "crypto/study/elastic.h"

#include "crypto/study/rc4.h"

enum { PERMUTATION_KEY_BYTES = 2 };

unsigned elastic_get_round_count(struct elastic_params params) {
    unsigned b = params.cipher->block_bits;
    return (params.cipher->cycles * params.bits + b - 1) / b - params.omitted_rounds;
}

size_t elastic_get_key_bytes(struct elastic_params params) {
    unsigned rounds = elastic_get_round_count(params);
    return 2 * PERMUTATION_KEY_BYTES + (rounds + 1) * elastic_get_block_bytes(params) +
           params.cipher->get_cycle_key_bytes(rounds);
}

/* Reads ELASTIC_MAX_BLOCK_BYTES from `bytes` and masks off the bits beyond the block size. */
static struct elastic_block load_block(const struct elastic_key *key, const uint8_t *bytes) {
    return (struct elastic_block){bits_load(bytes) & key->head_mask,
                                  bits_load(bytes + base_get_block_bytes(key->params.cipher)) & key->tail_mask};
}

static struct elastic_permutation read_permutation(const struct elastic_key *key, const uint8_t *bytes) {
    unsigned unit = key->params.cipher->rotation_bits / 8, units = key->rotated_bytes / unit;
    return (struct elastic_permutation){(uint8_t)(bytes[0] % units * unit), (uint8_t)(bytes[1] % units * unit)};
}

bool elastic_set_key(struct elastic_key *key, struct elastic_params params, const uint8_t secret[BASE_KEY_BYTES],
                     struct error *error) {
    const struct base_cipher *cipher = params.cipher;
    unsigned b = cipher->block_bits;
    if (params.bits < b || params.bits > 2 * b)
        return error_set(error, "elastic %s takes blocks of %u to %u bits, not %u", cipher->name, b, 2 * b,
                         params.bits);
    if (params.omitted_rounds >=
        elastic_get_round_count((struct elastic_params){.cipher = cipher, .bits = params.bits}))
        return error_set(error, "elastic %s cannot omit %u rounds: none would be left", cipher->name,
                         params.omitted_rounds);
    key->params = params;
    key->rounds = elastic_get_round_count(params);
    key->rotated_bytes = (params.bits - params.bits % cipher->rotation_bits) / 8;
    key->head_mask = bits_make_mask(b);
    key->tail_mask = bits_make_mask(params.bits - b);
    unsigned part_bits = b / cipher->swap_parts;
    for (unsigned i = 0; i < key->rounds; i++)
        key->swap_start[i] =
            (uint8_t)(i % cipher->swap_parts * part_bits + i / cipher->swap_parts * cipher->swap_step_bits % part_bits);

    uint8_t stream[ELASTIC_MAX_KEY_BYTES + ELASTIC_MAX_BLOCK_BYTES] = {0};
    struct rc4 rc4;
    rc4_init(&rc4, secret, ELASTIC_DROPPED_BYTES);
    rc4_generate(&rc4, stream, elastic_get_key_bytes(params));
    key->initial_permutation = read_permutation(key, stream);
    key->final_permutation = read_permutation(key, stream + PERMUTATION_KEY_BYTES);
    const uint8_t *next = stream + 2 * PERMUTATION_KEY_BYTES;
    for (unsigned i = 0; i <= key->rounds; i++, next += elastic_get_block_bytes(params))
        key->whitening[i] = load_block(key, next);
    memcpy(key->cycle_keys, next, cipher->get_cycle_key_bytes(key->rounds));
    return true;
}

/* Rotates the first key->rotated_bytes of `bytes` left by `distance` bytes. */
static void rotate_units(const struct elastic_key *key, uint8_t *bytes, unsigned distance) {
    uint8_t doubled[2 * ELASTIC_MAX_BLOCK_BYTES];
    memcpy(doubled, bytes, ELASTIC_MAX_BLOCK_BYTES);
    memcpy(doubled + key->rotated_bytes, bytes, ELASTIC_MAX_BLOCK_BYTES);
    memcpy(bytes, doubled + distance, key->rotated_bytes);
}

/* Swaps the bits that follow the whole rotation units with the same number of bits at byte `offset`. It is its own
 * inverse. */
static void exchange_fraction(const struct elastic_key *key, uint8_t *bytes, unsigned offset) {
    unsigned bits = key->params.bits - 8 * key->rotated_bytes;
    for (unsigned i = 0; 8 * i < bits; i++) {
        uint8_t *inside = bytes + offset + i, *fraction = bytes + key->rotated_bytes + i;
        uint8_t difference = (uint8_t)((*inside ^ *fraction) & 0xff00 >> MIN(bits - 8 * i, 8));
        *inside ^= difference;
        *fraction ^= difference;
    }
}

static void apply_permutation(const struct elastic_key *key, uint8_t *bytes, struct elastic_permutation permutation,
                              bool encrypting) {
    if (key->params.omit_permutations)
        return;
    if (encrypting)
        rotate_units(key, bytes, permutation.rotation);
    exchange_fraction(key, bytes, permutation.exchange);
    if (!encrypting)
        rotate_units(key, bytes, key->rotated_bytes - permutation.rotation);
}

static struct elastic_block load_and_permute(const struct elastic_key *key, const uint8_t *in, bool encrypting) {
    uint8_t bytes[ELASTIC_MAX_BLOCK_BYTES] = {0};
    memcpy(bytes, in, elastic_get_block_bytes(key->params));
    apply_permutation(key, bytes, encrypting ? key->initial_permutation : key->final_permutation, encrypting);
    return load_block(key, bytes);
}

static void permute_and_store(const struct elastic_key *key, struct elastic_block block, uint8_t *out,
                              bool encrypting) {
    uint8_t bytes[ELASTIC_MAX_BLOCK_BYTES] = {0};
    bits_store(bytes, block.head);
    bits_store(bytes + base_get_block_bytes(key->params.cipher), block.tail);
    apply_permutation(key, bytes, encrypting ? key->final_permutation : key->initial_permutation, encrypting);
    memcpy(out, bytes, elastic_get_block_bytes(key->params));
}

static struct elastic_block apply_whitening(struct elastic_block block, const struct elastic_block *whitening) {
    return (struct elastic_block){block.head ^ whitening->head, block.tail ^ whitening->tail};
}

/* Rotates the b bits of `head` left by `distance`. A 64-bit head is duplicated first, so that one 128-bit rotation
 * serves both widths. */
static bits128 rotate_head(const struct elastic_key *key, bits128 head, unsigned distance) {
    return rotate128(head | (head >> 64 & ~key->head_mask), distance) & key->head_mask;
}

void elastic_encrypt(const struct elastic_key *key, const uint8_t *in, uint8_t *out) {
    struct elastic_block block = apply_whitening(load_and_permute(key, in, true), &key->whitening[0]);
    for (unsigned i = 0; i < key->rounds; i++) {
        block.head = key->params.cipher->encrypt_cycle(block.head, key->cycle_keys, i, key->rounds);
        block = apply_whitening(block, &key->whitening[i + 1]);
        if (i + 1 < key->rounds) {
            unsigned start = key->swap_start[i];
            bits128 swapped_bits = rotate_head(key, block.head, start) & key->tail_mask;
            block = (struct elastic_block){block.head ^ rotate_head(key, block.tail, -start), swapped_bits};
        }
    }
    permute_and_store(key, block, out, true);
}

void elastic_decrypt(const struct elastic_key *key, const uint8_t *in, uint8_t *out) {
    struct elastic_block block = load_and_permute(key, in, false);
    for (unsigned i = key->rounds; i-- > 0;) {
        if (i + 1 < key->rounds) {
            unsigned start = key->swap_start[i];
            block.tail ^= rotate_head(key, block.head, start) & key->tail_mask;
            block.head ^= rotate_head(key, block.tail, -start);
        }
        block = apply_whitening(block, &key->whitening[i + 1]);
        block.head = key->params.cipher->decrypt_cycle(block.head, key->cycle_keys, i, key->rounds);
    }
    permute_and_store(key, apply_whitening(block, &key->whitening[0]), out, false);
}

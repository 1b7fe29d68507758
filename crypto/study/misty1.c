/* MISTY1 (RFC 2994). A cycle is the FL layer and two Feistel rounds. The last cycle is followed by one more FL layer
 * and the swap of the halves. */
#include "crypto/study/base.h"
#include "crypto/study/sboxes.h"

enum {
    MISTY1_CYCLES = 4,
    FL_BYTES = 4,  /* KL1, KL2 */
    FO_BYTES = 14, /* KO1, KI1, KO2, KI2, KO3, KI3, KO4 */
    LAYER_BYTES = 2 * FL_BYTES,
    CYCLE_BYTES = LAYER_BYTES + 2 * FO_BYTES,
};

static inline uint32_t fi(uint32_t in, uint32_t key) {
    uint32_t nine = misty1_s9[in >> 7] ^ (in & 0x7f);
    uint32_t seven = ((misty1_s7[in & 0x7f] ^ nine) & 0x7f) ^ key >> 9;
    return seven << 9 | (misty1_s9[nine ^ (key & 0x1ff)] ^ seven);
}

static inline uint32_t fo(uint32_t half, const uint8_t *key) {
    uint32_t left = half >> 16, right = half & 0xffff;
    for (unsigned i = 0; i < 3; i++, key += 4) {
        uint32_t next = fi(left ^ load_be16(key), load_be16(key + 2)) ^ right;
        left = right;
        right = next;
    }
    return (left ^ load_be16(key)) << 16 | right;
}

static uint32_t fl(uint32_t half, const uint8_t *key) {
    half ^= half >> 16 & load_be16(key);
    return half ^ (half | load_be16(key + 2)) << 16;
}

static uint32_t fl_inverse(uint32_t half, const uint8_t *key) {
    half ^= (half | load_be16(key + 2)) << 16;
    return half ^ (half >> 16 & load_be16(key));
}

static bits128 encrypt_cycle(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    keys += CYCLE_BYTES * index;
    uint32_t left = fl(bits_get_word(block, 0), keys), right = fl(bits_get_word(block, 1), keys + FL_BYTES);
    right ^= fo(left, keys + LAYER_BYTES);
    left ^= fo(right, keys + LAYER_BYTES + FO_BYTES);
    if (index + 1 == count)
        return bits_from_words(fl(right, keys + CYCLE_BYTES + FL_BYTES), fl(left, keys + CYCLE_BYTES), 0, 0);
    return bits_from_words(left, right, 0, 0);
}

static bits128 decrypt_cycle(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    keys += CYCLE_BYTES * index;
    uint32_t left = bits_get_word(block, 0), right = bits_get_word(block, 1);
    if (index + 1 == count) {
        left = fl_inverse(bits_get_word(block, 1), keys + CYCLE_BYTES);
        right = fl_inverse(bits_get_word(block, 0), keys + CYCLE_BYTES + FL_BYTES);
    }
    left ^= fo(right, keys + LAYER_BYTES + FO_BYTES);
    right ^= fo(left, keys + LAYER_BYTES);
    return bits_from_words(fl_inverse(left, keys), fl_inverse(right, keys + FL_BYTES), 0, 0);
}

static size_t get_cycle_key_bytes(unsigned count) {
    return CYCLE_BYTES * count + LAYER_BYTES;
}

static inline uint8_t *store_words(uint8_t *out, const uint16_t *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        store_be16(out + 2 * i, words[i]);
    return out + 2 * count;
}

static void expand_key(struct base_key *key, const uint8_t secret[BASE_KEY_BYTES]) {
    uint16_t k[16], derived[16]; /* each stored twice, so that indexes need no modulo */
    for (unsigned i = 0; i < 8; i++)
        k[i] = k[i + 8] = load_be16(secret + 2 * i);
    for (unsigned i = 0; i < 8; i++)
        derived[i] = derived[i + 8] = (uint16_t)fi(k[i], k[i + 1]);
    uint8_t *out = key->cycle_keys;
    for (unsigned cycle = 0; cycle <= MISTY1_CYCLES; cycle++) {
        const uint16_t layer[] = {k[cycle], derived[cycle + 6], derived[cycle + 2], k[cycle + 4]};
        out = store_words(out, layer, COUNT_OF(layer));
        for (unsigned i = 2 * cycle; cycle < MISTY1_CYCLES && i < 2 * cycle + 2; i++) {
            const uint16_t round[] = {k[i],     derived[i + 5], k[i + 2], derived[i + 1],
                                      k[i + 7], derived[i + 3], k[i + 4]};
            out = store_words(out, round, COUNT_OF(round));
        }
    }
}

const struct base_cipher base_misty1 = {
    .name = "misty1",
    .block_bits = 64,
    .cycles = MISTY1_CYCLES,
    .encrypt_cycle = encrypt_cycle,
    .decrypt_cycle = decrypt_cycle,
    .get_cycle_key_bytes = get_cycle_key_bytes,
    .expand_key = expand_key,
    .rotation_bits = 32,
    .swap_parts = 2,
    .swap_step_bits = 16,
};

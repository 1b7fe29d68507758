/* Camellia-128 (RFC 3713). A cycle is two Feistel rounds. Every third cycle is followed by the FL layer, except the
 * last, which is followed by the swap of the halves. */
#include "crypto/study/base.h"
#include "crypto/study/sboxes.h"

enum { CAMELLIA_CYCLES = 9, CYCLES_PER_LAYER = 3, KEY_PAIR_BYTES = 16 };

/* Each input byte's contribution to the output of F, through its S-box and the P function. */
static uint64_t sp_tables[8][256];

__attribute__((constructor)) static void build_tables(void) {
    static const uint64_t p_masks[8] = {0x0101010001000001, 0x0001010101010000, 0x0100010100010100, 0x0101000100000101,
                                        0x0001010100010101, 0x0100010101000101, 0x0101000101010001, 0x0101010001010100};
    for (unsigned x = 0; x < 256; x++) {
        uint8_t s1 = camellia_s1[x], s2 = rotate8(s1, 1), s3 = rotate8(s1, 7), s4 = camellia_s1[rotate8((uint8_t)x, 1)];
        const uint8_t boxes[8] = {s1, s2, s3, s4, s2, s3, s4, s1};
        for (unsigned i = 0; i < 8; i++)
            sp_tables[i][x] = p_masks[i] * boxes[i];
    }
}

static inline uint64_t apply_f(uint64_t half, uint64_t key) {
    uint64_t in = half ^ key, out = 0;
    for (unsigned i = 0; i < 8; i++)
        out ^= sp_tables[i][in >> (56 - 8 * i) & 0xff];
    return out;
}

/* FL is apply_and_step followed by apply_or_step; its inverse reverses the order. */
static uint64_t apply_and_step(uint64_t half, const uint8_t key[8]) {
    return half ^ rotate32((uint32_t)(half >> 32) & load_be32(key), 1);
}

static uint64_t apply_or_step(uint64_t half, const uint8_t key[8]) {
    return half ^ (uint64_t)((uint32_t)half | load_be32(key + 4)) << 32;
}

static uint64_t fl(uint64_t half, const uint8_t key[8]) {
    return apply_or_step(apply_and_step(half, key), key);
}

static uint64_t fl_inverse(uint64_t half, const uint8_t key[8]) {
    return apply_and_step(apply_or_step(half, key), key);
}

static size_t get_key_offset(unsigned index) {
    return KEY_PAIR_BYTES * (size_t)(index + index / CYCLES_PER_LAYER);
}

static bits128 encrypt_cycle(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    keys += get_key_offset(index);
    uint64_t left = bits_get_high(block), right = (uint64_t)block;
    right ^= apply_f(left, load_be64(keys));
    left ^= apply_f(right, load_be64(keys + 8));
    if (index + 1 == count)
        return bits_join(right, left);
    if ((index + 1) % CYCLES_PER_LAYER == 0)
        return bits_join(fl(left, keys + 16), fl_inverse(right, keys + 24));
    return bits_join(left, right);
}

static bits128 decrypt_cycle(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    keys += get_key_offset(index);
    if (index + 1 == count)
        block = rotate128(block, 64);
    else if ((index + 1) % CYCLES_PER_LAYER == 0)
        block = bits_join(fl_inverse(bits_get_high(block), keys + 16), fl((uint64_t)block, keys + 24));
    uint64_t left = bits_get_high(block), right = (uint64_t)block;
    left ^= apply_f(right, load_be64(keys + 8));
    return bits_join(left, right ^ apply_f(left, load_be64(keys)));
}

static size_t get_cycle_key_bytes(unsigned count) {
    return get_key_offset(count - 1) + KEY_PAIR_BYTES;
}

static void expand_key(struct base_key *key, const uint8_t secret[BASE_KEY_BYTES]) {
    bits128 kl = bits_load(secret);
    uint64_t left = bits_get_high(kl), right = (uint64_t)kl;
    right ^= apply_f(left, 0xa09e667f3bcc908b);
    left ^= apply_f(right, 0xb67ae8584caa73b2) ^ bits_get_high(kl);
    right ^= apply_f(left, 0xc6ef372fe94f82be) ^ (uint64_t)kl;
    left ^= apply_f(right, 0x54ff53a5f1d36f1c);
    bits128 ka = bits_join(left, right);
    const bits128 pairs[] = {
        ka,
        rotate128(kl, 15),
        rotate128(ka, 15),
        rotate128(ka, 30), /* FL */
        rotate128(kl, 45),
        bits_join(bits_get_high(rotate128(ka, 45)), (uint64_t)rotate128(kl, 60)),
        rotate128(ka, 60),
        rotate128(kl, 77), /* FL */
        rotate128(kl, 94),
        rotate128(ka, 94),
        rotate128(kl, 111),
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        bits_store(key->cycle_keys + KEY_PAIR_BYTES * i, pairs[i]);
    key->whitening[0] = kl;
    key->whitening[CAMELLIA_CYCLES] = rotate128(ka, 111);
}

const struct base_cipher base_camellia = {
    .name = "camellia",
    .block_bits = 128,
    .cycles = CAMELLIA_CYCLES,
    .encrypt_cycle = encrypt_cycle,
    .decrypt_cycle = decrypt_cycle,
    .get_cycle_key_bytes = get_cycle_key_bytes,
    .expand_key = expand_key,
    .rotation_bits = 8,
    .swap_parts = 2,
    .swap_step_bits = 8,
};

/* RC6-32/20/16. A cycle is four rounds. RC6's pre- and post-whitening belong to the first and the last cycle. Its words
 * are little-endian. */
#include "crypto/study/base.h"

enum { RC6_CYCLES = 5, ROUNDS_PER_CYCLE = 4, WORDS_PER_CYCLE = 2 * ROUNDS_PER_CYCLE, WHITENING_WORDS = 4 };

struct registers {
    uint32_t a, b, c, d;
};

static uint32_t load_key_word(const uint8_t *keys, unsigned index) {
    return __builtin_bswap32(load_be32(keys + 4 * index));
}

static struct registers split_block(bits128 block) {
    return (struct registers){__builtin_bswap32(bits_get_word(block, 0)), __builtin_bswap32(bits_get_word(block, 1)),
                              __builtin_bswap32(bits_get_word(block, 2)), __builtin_bswap32(bits_get_word(block, 3))};
}

static bits128 join_registers(struct registers r) {
    return bits_from_words(__builtin_bswap32(r.a), __builtin_bswap32(r.b), __builtin_bswap32(r.c),
                           __builtin_bswap32(r.d));
}

/* Returns RC6's quadratic function f(x) = x(2x + 1) of `word`, rotated left by 5 bits. */
static uint32_t apply_f(uint32_t word) {
    return rotate32(word * (2 * word + 1), 5);
}

static bits128 encrypt_cycle(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    struct registers r = split_block(block);
    if (index == 0) {
        r.b += load_key_word(keys, 0);
        r.d += load_key_word(keys, 1);
    }
    unsigned key_index = 2 + WORDS_PER_CYCLE * index;
    for (unsigned round = 0; round < ROUNDS_PER_CYCLE; round++, key_index += 2) {
        uint32_t t = apply_f(r.b), u = apply_f(r.d);
        r = (struct registers){r.b, rotate32(r.c ^ u, t) + load_key_word(keys, key_index + 1), r.d,
                               rotate32(r.a ^ t, u) + load_key_word(keys, key_index)};
    }
    if (index + 1 == count) {
        r.a += load_key_word(keys, key_index);
        r.c += load_key_word(keys, key_index + 1);
    }
    return join_registers(r);
}

static bits128 decrypt_cycle(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    struct registers r = split_block(block);
    unsigned key_index = 2 + WORDS_PER_CYCLE * (index + 1);
    if (index + 1 == count) {
        r.a -= load_key_word(keys, key_index);
        r.c -= load_key_word(keys, key_index + 1);
    }
    for (unsigned round = 0; round < ROUNDS_PER_CYCLE; round++, key_index -= 2) {
        uint32_t t = apply_f(r.a), u = apply_f(r.c);
        r = (struct registers){rotate32(r.d - load_key_word(keys, key_index - 2), -u) ^ t, r.a,
                               rotate32(r.b - load_key_word(keys, key_index - 1), -t) ^ u, r.c};
    }
    if (index == 0) {
        r.b -= load_key_word(keys, 0);
        r.d -= load_key_word(keys, 1);
    }
    return join_registers(r);
}

/* Returns the size of the round keys for `count` cycles, including the whitening keys. */
static size_t get_cycle_key_bytes(unsigned count) {
    return sizeof(uint32_t) * (WORDS_PER_CYCLE * count + WHITENING_WORDS);
}

static void expand_key(struct base_key *key, const uint8_t secret[BASE_KEY_BYTES]) {
    enum { WORDS = WORDS_PER_CYCLE * RC6_CYCLES + WHITENING_WORDS, SECRET_WORDS = BASE_KEY_BYTES / 4, PASSES = 3 };
    uint32_t schedule[WORDS], mix[SECRET_WORDS], a = 0, b = 0;
    for (unsigned i = 0; i < SECRET_WORDS; i++)
        mix[i] = load_key_word(secret, i);
    for (unsigned i = 0; i < WORDS; i++)
        schedule[i] = 0xb7e15163 + i * 0x9e3779b9;
    for (unsigned i = 0; i < PASSES * WORDS; i++) {
        a = schedule[i % WORDS] = rotate32(schedule[i % WORDS] + a + b, 3);
        b = mix[i % SECRET_WORDS] = rotate32(mix[i % SECRET_WORDS] + a + b, a + b);
    }
    for (unsigned i = 0; i < WORDS; i++)
        store_be32(key->cycle_keys + 4 * i, __builtin_bswap32(schedule[i]));
}

const struct base_cipher base_rc6 = {
    .name = "rc6",
    .block_bits = 128,
    .cycles = RC6_CYCLES,
    .encrypt_cycle = encrypt_cycle,
    .decrypt_cycle = decrypt_cycle,
    .get_cycle_key_bytes = get_cycle_key_bytes,
    .expand_key = expand_key,
    .rotation_bits = 32,
    .swap_parts = 1,
    .swap_step_bits = 32,
};

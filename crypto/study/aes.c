/* AES-128 (FIPS 197). A cycle is one round without its AddRoundKey, which counts as whitening. */
#include "crypto/study/base.h"

enum { AES_ROUNDS = 10 };

static uint8_t sbox[256], inverse_sbox[256];

/* T-tables, by row: a byte's contribution to its column through SubBytes and MixColumns, and through InvMixColumns
 * alone. */
static uint32_t encrypt_tables[4][256], inverse_mix_tables[4][256];

static uint8_t multiply_by_x(uint8_t value) {
    return (uint8_t)(value << 1 ^ (value >> 7) * 0x1b);
}

/* Multiplies `value` by each byte of `factors` in GF(2^8). */
static uint32_t multiply_bytes(uint8_t value, uint32_t factors) {
    uint32_t sum = 0;
    for (; factors != 0; factors = factors >> 1 & 0x7f7f7f7f, value = multiply_by_x(value))
        sum ^= (factors & 0x01010101) * value;
    return sum;
}

__attribute__((constructor)) static void build_tables(void) {
    uint8_t powers[255] = {1}; /* of 3, which generates the field */
    for (unsigned i = 1; i < 255; i++)
        powers[i] = powers[i - 1] ^ multiply_by_x(powers[i - 1]);
    memset(sbox, 0x63, sizeof sbox);
    for (unsigned i = 0; i < 255; i++)
        for (unsigned rotation = 0; rotation < 5; rotation++)
            sbox[powers[i]] ^= rotate8(powers[(255 - i) % 255], rotation);
    for (unsigned x = 0; x < 256; x++) {
        inverse_sbox[sbox[x]] = (uint8_t)x;
        for (unsigned row = 0; row < 4; row++) {
            encrypt_tables[row][x] = rotate32(multiply_bytes(sbox[x], 0x02010103), 32 - 8 * row);
            inverse_mix_tables[row][x] = rotate32(multiply_bytes((uint8_t)x, 0x0e090d0b), 32 - 8 * row);
        }
    }
}

/* Returns the XOR of the `table` entries for row 0 of `a`, row 1 of `b`, row 2 of `c` and row 3 of `d`. */
static inline uint32_t look_up_column(uint32_t table[4][256], uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return table[0][a >> 24] ^ table[1][b >> 16 & 0xff] ^ table[2][c >> 8 & 0xff] ^ table[3][d & 0xff];
}

/* Returns the column formed by applying `box` to row 0 of `a`, row 1 of `b`, row 2 of `c` and row 3 of `d`. */
static inline uint32_t substitute_column(const uint8_t box[256], uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return (uint32_t)box[a >> 24] << 24 | (uint32_t)box[b >> 16 & 0xff] << 16 | (uint32_t)box[c >> 8 & 0xff] << 8 |
           box[d & 0xff];
}

static bits128 encrypt_cycle_with_tables(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    (void)keys;
    uint32_t a = bits_get_word(block, 0), b = bits_get_word(block, 1), c = bits_get_word(block, 2),
             d = bits_get_word(block, 3);
    if (index + 1 == count)
        return bits_from_words(substitute_column(sbox, a, b, c, d), substitute_column(sbox, b, c, d, a),
                               substitute_column(sbox, c, d, a, b), substitute_column(sbox, d, a, b, c));
    return bits_from_words(look_up_column(encrypt_tables, a, b, c, d), look_up_column(encrypt_tables, b, c, d, a),
                           look_up_column(encrypt_tables, c, d, a, b), look_up_column(encrypt_tables, d, a, b, c));
}

static bits128 encrypt_cycle_bytewise(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    (void)keys;
    uint8_t state[16], shifted[16];
    bits_store(state, block);
    for (unsigned i = 0; i < 16; i++)
        shifted[i] = sbox[state[5 * i % 16]];
    if (index + 1 == count)
        return bits_load(shifted);
    for (unsigned column_start = 0; column_start < 16; column_start += 4) {
        const uint8_t *column = shifted + column_start;
        uint8_t column_sum = column[0] ^ column[1] ^ column[2] ^ column[3];
        for (unsigned row = 0; row < 4; row++)
            state[column_start + row] = column[row] ^ column_sum ^ multiply_by_x(column[row] ^ column[(row + 1) % 4]);
    }
    return bits_load(state);
}

static bits128 decrypt_cycle(bits128 block, const uint8_t *keys, unsigned index, unsigned count) {
    (void)keys;
    uint32_t a = bits_get_word(block, 0), b = bits_get_word(block, 1), c = bits_get_word(block, 2),
             d = bits_get_word(block, 3);
    if (index + 1 < count) {
        a = look_up_column(inverse_mix_tables, a, a, a, a);
        b = look_up_column(inverse_mix_tables, b, b, b, b);
        c = look_up_column(inverse_mix_tables, c, c, c, c);
        d = look_up_column(inverse_mix_tables, d, d, d, d);
    }
    return bits_from_words(substitute_column(inverse_sbox, a, d, c, b), substitute_column(inverse_sbox, b, a, d, c),
                           substitute_column(inverse_sbox, c, b, a, d), substitute_column(inverse_sbox, d, c, b, a));
}

static size_t get_cycle_key_bytes(unsigned count) {
    (void)count;
    return 0;
}

static void expand_key(struct base_key *key, const uint8_t secret[BASE_KEY_BYTES]) {
    bits128 last = key->whitening[0] = bits_load(secret);
    uint8_t round_constant = 1;
    for (unsigned i = 1; i <= AES_ROUNDS; i++, round_constant = multiply_by_x(round_constant)) {
        uint32_t rotated = rotate32(bits_get_word(last, 3), 8);
        uint32_t word = substitute_column(sbox, rotated, rotated, rotated, rotated) ^ (uint32_t)round_constant << 24;
        last ^= last >> 32; /* Prefix XOR of the four words. */
        last ^= last >> 64;
        key->whitening[i] = last ^= bits_from_words(word, word, word, word);
    }
}

#define AES_CIPHER(cipher_name, forward_cycle)                                                                         \
    {.name = (cipher_name),                                                                                            \
     .block_bits = 128,                                                                                                \
     .cycles = AES_ROUNDS,                                                                                             \
     .encrypt_cycle = (forward_cycle),                                                                                 \
     .decrypt_cycle = decrypt_cycle,                                                                                   \
     .get_cycle_key_bytes = get_cycle_key_bytes,                                                                       \
     .expand_key = expand_key,                                                                                         \
     .rotation_bits = 8,                                                                                               \
     .swap_parts = 1,                                                                                                  \
     .swap_step_bits = 8}

const struct base_cipher base_aes = AES_CIPHER("aes", encrypt_cycle_with_tables);
const struct base_cipher base_aes_bytewise = AES_CIPHER("aes-bytewise", encrypt_cycle_bytewise);

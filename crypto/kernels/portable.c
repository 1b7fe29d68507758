/* The kernel for any CPU: bitsliced AES, and GHASH from integer multiplication. */
#include <assert.h>

#include "crypto/kernel.h"
#include "crypto/kernels/bitslice.h"

static_assert((int)SLICE_BLOCKS == KERNEL_PARALLEL_BLOCKS, "encrypt_blocks processes exactly one slice");

enum { WORD_BYTES = 4 };

static void xor_block(uint8_t *block, const uint8_t *other) {
    for (size_t i = 0; i < AES_BLOCK_BYTES; i++)
        block[i] ^= other[i];
}

static void expand_key(const uint8_t *key, unsigned rounds, uint8_t *schedule) {
    size_t key_blocks = rounds == AES128_ROUNDS ? 1 : 2;
    memcpy(schedule, key, key_blocks * AES_BLOCK_BYTES);
    for (size_t round = key_blocks; round <= rounds; round++) {
        uint8_t *next = schedule + round * AES_BLOCK_BYTES;
        uint8_t substituted[AES_BLOCK_BYTES];
        struct slice slice = slice_load(next - AES_BLOCK_BYTES, 1);
        slice_sub_bytes(&slice);
        slice_store(slice, substituted, 1);

        uint32_t word = load_be32(substituted + AES_BLOCK_BYTES - WORD_BYTES);
        if (round % key_blocks == 0)
            word = (word << 8 | word >> 24) ^ schedule_get_round_constant(round / key_blocks) << 24;
        for (size_t offset = 0; offset < AES_BLOCK_BYTES; offset += WORD_BYTES) {
            word ^= load_be32(next - key_blocks * AES_BLOCK_BYTES + offset);
            store_be32(next + offset, word);
        }
    }
}

static void invert_round_keys(const uint8_t *in, uint8_t *out, size_t blocks) {
    for (size_t i = 0; i < blocks; i++) {
        struct slice slice = slice_load(in + i * AES_BLOCK_BYTES, 1);
        slice_inverse_mix_columns(&slice);
        slice_store(slice, out + (blocks - 1 - i) * AES_BLOCK_BYTES, 1);
    }
}

static void encrypt_blocks(const uint8_t *schedule, unsigned rounds,
                           uint8_t blocks[KERNEL_PARALLEL_BLOCKS][AES_BLOCK_BYTES]) {
    struct slice keys[AES256_ROUNDS + 1];
    slice_load_schedule(schedule, rounds, keys);
    struct slice slice = slice_load((const uint8_t *)blocks, SLICE_BLOCKS);
    slice_encrypt(&slice, keys, rounds);
    slice_store(slice, (uint8_t *)blocks, SLICE_BLOCKS);
}

static void cbc_encrypt(const uint8_t *schedule, unsigned rounds, uint8_t *chain, const uint8_t *in, uint8_t *out,
                        size_t blocks) {
    struct slice keys[AES256_ROUNDS + 1];
    slice_load_schedule(schedule, rounds, keys);
    for (size_t offset = 0; offset < blocks * AES_BLOCK_BYTES; offset += AES_BLOCK_BYTES) {
        xor_block(chain, in + offset);
        struct slice slice = slice_load(chain, 1);
        slice_encrypt(&slice, keys, rounds);
        slice_store(slice, chain, 1);
        memcpy(out + offset, chain, AES_BLOCK_BYTES);
    }
}

static void cbc_decrypt(const uint8_t *schedule, unsigned rounds, const uint8_t *iv, const uint8_t *in, uint8_t *out,
                        size_t blocks) {
    struct slice keys[AES256_ROUNDS + 1];
    slice_load_schedule(schedule, rounds, keys);
    uint8_t chain[(1 + SLICE_BLOCKS) * AES_BLOCK_BYTES]; /* the previous block, then the current blocks */
    memcpy(chain, iv, AES_BLOCK_BYTES);
    for (size_t first = 0; first < blocks; first += SLICE_BLOCKS) {
        size_t count = MIN(blocks - first, SLICE_BLOCKS);
        memcpy(chain + AES_BLOCK_BYTES, in + first * AES_BLOCK_BYTES, count * AES_BLOCK_BYTES);
        struct slice slice = slice_load(chain + AES_BLOCK_BYTES, count);
        slice_decrypt(&slice, keys, rounds);
        slice_store(slice, out + first * AES_BLOCK_BYTES, count);
        for (size_t i = 0; i < count; i++)
            xor_block(out + (first + i) * AES_BLOCK_BYTES, chain + i * AES_BLOCK_BYTES);
        memcpy(chain, chain + count * AES_BLOCK_BYTES, AES_BLOCK_BYTES);
    }
}

/* Returns the carry-less product of `a` and `b`. Each factor is split into four parts that keep every fourth bit. A
 * column of two parts' integer product sums at most eight ones, so its carries never reach the next kept bit. */
static uint64_t clmul_32(uint32_t a, uint32_t b) {
    const uint64_t stride_mask = 0x1111111111111111U;
    uint64_t product = 0;
    for (unsigned residue = 0; residue < 4; residue++) {
        uint64_t sum = 0;
        for (unsigned i = 0; i < 4; i++)
            sum ^= (a & stride_mask << i) * (b & stride_mask << ((residue - i) % 4));
        product |= sum & stride_mask << residue;
    }
    return product;
}

struct wide_word {
    uint64_t low, high;
};

/* Returns the 128-bit carry-less product of `a` and `b`, by Karatsuba multiplication. */
static struct wide_word clmul_64(uint64_t a, uint64_t b) {
    uint64_t low = clmul_32((uint32_t)a, (uint32_t)b);
    uint64_t high = clmul_32((uint32_t)(a >> 32), (uint32_t)(b >> 32));
    uint64_t middle = clmul_32((uint32_t)(a ^ a >> 32), (uint32_t)(b ^ b >> 32)) ^ low ^ high;
    return (struct wide_word){low ^ middle << 32, high ^ middle >> 32};
}

/* Multiplies in GHASH's field. Read as a big-endian number, a block is bit-reflected, so the product needs a one-bit
 * shift, and reduction by x^128 = x^7 + x^2 + x + 1 folds its low half into its high half. */
static struct wide_word field_multiply(struct wide_word a, struct wide_word b) {
    struct wide_word low = clmul_64(a.low, b.low);
    struct wide_word high = clmul_64(a.high, b.high);
    struct wide_word middle = clmul_64(a.low ^ a.high, b.low ^ b.high);
    uint64_t words[4] = {low.low, low.high ^ middle.low ^ low.low ^ high.low,
                         high.low ^ middle.high ^ low.high ^ high.high, high.high};
    for (size_t i = 3; i > 0; i--)
        words[i] = words[i] << 1 | words[i - 1] >> 63;
    words[0] <<= 1;
    for (size_t i = 0; i < 2; i++) {
        words[i + 2] ^= words[i] ^ words[i] >> 1 ^ words[i] >> 2 ^ words[i] >> 7;
        words[i + 1] ^= words[i] << 63 ^ words[i] << 62 ^ words[i] << 57;
    }
    return (struct wide_word){words[2], words[3]};
}

static struct wide_word load_wide(const uint8_t *block) {
    return (struct wide_word){load_be64(block + 8), load_be64(block)};
}

static void update_ghash(const uint8_t *hash_key, uint8_t *state, const uint8_t *in, size_t blocks) {
    for (size_t i = 0; i < blocks; i++) {
        xor_block(state, in + i * AES_BLOCK_BYTES);
        struct wide_word product = field_multiply(load_wide(state), load_wide(hash_key));
        store_be64(state, product.high);
        store_be64(state + 8, product.low);
    }
}

const struct kernel kernel_portable = {
    .name = "portable",
    .expand = expand_key,
    .invert = invert_round_keys,
    .encrypt = encrypt_blocks,
    .cbc_encrypt = cbc_encrypt,
    .cbc_decrypt = cbc_decrypt,
    .ghash = update_ghash,
};

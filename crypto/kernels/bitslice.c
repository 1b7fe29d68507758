#include "crypto/kernels/bitslice.h"

enum { COLUMN_BYTES = 4, ROW_BITS = 16 };

/* Spreads the four bytes of `column` over the even bytes of a word. */
static uint64_t spread_column(const uint8_t *column) {
    uint64_t word = 0;
    for (size_t row = 0; row < COLUMN_BYTES; row++)
        word |= (uint64_t)column[row] << (ROW_BITS * row);
    return word;
}

/* Writes the even bytes of `word` to `column`; the inverse of spread_column. */
static void gather_column(uint64_t word, uint8_t *column) {
    for (size_t row = 0; row < COLUMN_BYTES; row++)
        column[row] = (uint8_t)(word >> (ROW_BITS * row));
}

/* Swaps bit b of byte k of word j with bit j of byte k of word b. */
static void transpose_bits(uint64_t words[SLICE_PLANES]) {
    static const uint64_t masks[] = {0x5555555555555555U, 0x3333333333333333U, 0x0f0f0f0f0f0f0f0fU};
    for (unsigned level = 0; level < COUNT_OF(masks); level++) {
        unsigned distance = 1U << level;
        for (unsigned low = 0; low < SLICE_PLANES; low++) {
            if (low & distance)
                continue;
            uint64_t difference = ((words[low] >> distance) ^ words[low + distance]) & masks[level];
            words[low] ^= difference << distance;
            words[low + distance] ^= difference;
        }
    }
}

struct slice slice_load(const uint8_t *blocks, size_t count) {
    struct slice slice = {0};
    for (size_t block = 0; block < count; block++) {
        for (size_t column = 0; column < 2; column++) {
            const uint8_t *source = blocks + block * AES_BLOCK_BYTES + column * COLUMN_BYTES;
            slice.plane[SLICE_BLOCKS * column + block] =
                spread_column(source) | spread_column(source + 2 * COLUMN_BYTES) << 8;
        }
    }
    transpose_bits(slice.plane);
    return slice;
}

void slice_store(struct slice slice, uint8_t *blocks, size_t count) {
    transpose_bits(slice.plane);
    for (size_t block = 0; block < count; block++)
        for (size_t column = 0; column < 4; column++)
            gather_column(slice.plane[SLICE_BLOCKS * (column % 2) + block] >> (8 * (column / 2)),
                          blocks + block * AES_BLOCK_BYTES + column * COLUMN_BYTES);
}

void slice_load_schedule(const uint8_t *schedule, unsigned rounds, struct slice keys[AES256_ROUNDS + 1]) {
    for (size_t first = 0; first <= rounds; first += SLICE_BLOCKS) {
        size_t count = MIN(rounds + 1 - first, SLICE_BLOCKS);
        struct slice round_keys = slice_load(schedule + first * AES_BLOCK_BYTES, count);
        for (size_t block = 0; block < count; block++) {
            for (size_t b = 0; b < SLICE_PLANES; b++) {
                uint64_t bits = (round_keys.plane[b] >> block) & 0x1111111111111111U;
                keys[first + block].plane[b] = (bits << SLICE_BLOCKS) - bits;
            }
        }
    }
}

/* Boyar and Peralta's S-box circuit (ePrint 2009/191), with the paper's variable names: x0 and s0 are the most
 * significant bits. */
void slice_sub_bytes(struct slice *slice) {
    uint64_t *p = slice->plane;
    uint64_t x0 = p[7], x1 = p[6], x2 = p[5], x3 = p[4], x4 = p[3], x5 = p[2], x6 = p[1], x7 = p[0];

    /* The linear map into the tower field. */
    uint64_t y14 = x3 ^ x5, y13 = x0 ^ x6, y9 = x0 ^ x3, y8 = x0 ^ x5, t0 = x1 ^ x2, y1 = t0 ^ x7, y4 = y1 ^ x3;
    uint64_t y12 = y13 ^ y14, y2 = y1 ^ x0, y5 = y1 ^ x6, y3 = y5 ^ y8, t1 = x4 ^ y12, y15 = t1 ^ x5, y20 = t1 ^ x1;
    uint64_t y6 = y15 ^ x7, y10 = y15 ^ t0, y11 = y20 ^ y9, y7 = x7 ^ y11, y17 = y10 ^ y11, y19 = y10 ^ y8;
    uint64_t y16 = t0 ^ y11, y21 = y13 ^ y16, y18 = x0 ^ y16;

    /* The norm, an element of GF(16). */
    uint64_t t2 = y12 & y15, t4 = (y3 & y6) ^ t2, t6 = (y4 & x7) ^ t2;
    uint64_t t7 = y13 & y16, t9 = (y5 & y1) ^ t7, t11 = (y2 & y7) ^ t7;
    uint64_t t12 = y9 & y11, t14 = (y14 & y17) ^ t12, t16 = (y8 & y10) ^ t12;
    uint64_t t21 = t4 ^ t14 ^ y20, t22 = t6 ^ t16 ^ y19, t23 = t9 ^ t14 ^ y21, t24 = t11 ^ t16 ^ y18;

    /* The inverse of the norm. */
    uint64_t t25 = t21 ^ t22, t26 = t21 & t23, t27 = t24 ^ t26, t29 = (t25 & t27) ^ t22;
    uint64_t t33 = ((t22 ^ t26) & (t23 ^ t24)) ^ t24, t36 = t24 & (t27 ^ t33), t37 = t36 ^ t23 ^ t33;
    uint64_t t40 = t25 ^ (t29 & (t27 ^ t36));
    uint64_t t41 = t40 ^ t37, t42 = t29 ^ t33, t43 = t29 ^ t40, t44 = t33 ^ t37, t45 = t42 ^ t41;

    /* The products that form the byte's inverse. */
    uint64_t z0 = t44 & y15, z1 = t37 & y6, z2 = t33 & x7, z3 = t43 & y16, z4 = t40 & y1, z5 = t29 & y7;
    uint64_t z6 = t42 & y11, z7 = t45 & y17, z8 = t41 & y10, z9 = t44 & y12, z10 = t37 & y3, z11 = t33 & y4;
    uint64_t z12 = t43 & y13, z13 = t40 & y5, z14 = t29 & y2, z15 = t42 & y9, z16 = t45 & y14, z17 = t41 & y8;

    /* The inverse linear map, combined with the affine transformation. */
    uint64_t t46 = z15 ^ z16, t48 = z5 ^ z13, t49 = z9 ^ z10, t50 = z2 ^ z12, t52 = z7 ^ z8, t53 = z0 ^ z3;
    uint64_t t54 = z6 ^ z7, t56 = z12 ^ t48, t57 = t50 ^ t53, t58 = z4 ^ t46, t59 = z3 ^ t54, t60 = t46 ^ t57;
    uint64_t t61 = z14 ^ t57, t62 = t52 ^ t58, t63 = t49 ^ t58, t64 = z4 ^ t59, t65 = t61 ^ t62, t66 = z1 ^ t63;
    uint64_t t67 = t64 ^ t65, s3 = t53 ^ t66;
    p[7] = t59 ^ t63;
    p[6] = ~(t64 ^ s3);
    p[5] = ~(z16 ^ z17 ^ t67);
    p[4] = s3;
    p[3] = z2 ^ z5 ^ t66;
    p[2] = z10 ^ z11 ^ t65;
    p[1] = ~(t56 ^ t62);
    p[0] = ~(t48 ^ t60);
}

static void undo_affine_step(struct slice *slice) {
    struct slice in = *slice;
    for (size_t b = 0; b < SLICE_PLANES; b++)
        slice->plane[b] = in.plane[(b + 2) % 8] ^ in.plane[(b + 5) % 8] ^ in.plane[(b + 7) % 8];
    slice->plane[0] = ~slice->plane[0];
    slice->plane[2] = ~slice->plane[2];
}

/* SubBytes is field inversion followed by an affine transformation, and inversion is an involution. */
static void inverse_sub_bytes(struct slice *slice) {
    undo_affine_step(slice);
    slice_sub_bytes(slice);
    undo_affine_step(slice);
}

/* Rotates the rows of `plane` that `row_mask` selects by `columns` (1 to 3) columns. */
static inline uint64_t rotate_rows(uint64_t plane, uint64_t row_mask, unsigned columns) {
    unsigned bits = SLICE_BLOCKS * columns;
    uint64_t unwrapped_mask = row_mask & (0x0001000100010001U * (0xffffU >> bits));
    return (plane & ~row_mask) | ((plane >> bits) & unwrapped_mask) |
           ((plane << (ROW_BITS - bits)) & row_mask & ~unwrapped_mask);
}

static inline void shift_rows(struct slice *slice, bool inverse) {
    const uint64_t odd_rows = 0xffff0000ffff0000U, last_rows = 0xffffffff00000000U;
    for (size_t b = 0; b < SLICE_PLANES; b++)
        slice->plane[b] = rotate_rows(rotate_rows(slice->plane[b], last_rows, 2), odd_rows, inverse ? 3 : 1);
}

/* Rotates each column of `plane` up by `rows` rows. */
static inline uint64_t rotate_columns(uint64_t plane, unsigned rows) {
    return plane >> (ROW_BITS * rows) | plane << (64 - ROW_BITS * rows);
}

/* Multiplies every byte by x in GF(2^8) (xtime). */
static inline struct slice multiply_by_x(struct slice in) {
    const uint64_t *p = in.plane;
    return (struct slice){{p[7], p[0] ^ p[7], p[1], p[2] ^ p[7], p[3] ^ p[7], p[4], p[5], p[6]}};
}

static inline void xor_slice(struct slice *slice, const struct slice *other) {
    for (size_t b = 0; b < SLICE_PLANES; b++)
        slice->plane[b] ^= other->plane[b];
}

static inline void mix_columns(struct slice *slice) {
    struct slice adjacent_sums;
    for (size_t b = 0; b < SLICE_PLANES; b++) {
        uint64_t next = rotate_columns(slice->plane[b], 1);
        adjacent_sums.plane[b] = slice->plane[b] ^ next;
        slice->plane[b] = next ^ rotate_columns(adjacent_sums.plane[b], 2);
    }
    adjacent_sums = multiply_by_x(adjacent_sums);
    xor_slice(slice, &adjacent_sums);
}

/* The inverse polynomial is the forward one times 4x^2 + 5. */
void slice_inverse_mix_columns(struct slice *slice) {
    struct slice opposite_sums;
    for (size_t b = 0; b < SLICE_PLANES; b++)
        opposite_sums.plane[b] = slice->plane[b] ^ rotate_columns(slice->plane[b], 2);
    opposite_sums = multiply_by_x(multiply_by_x(opposite_sums));
    xor_slice(slice, &opposite_sums);
    mix_columns(slice);
}

void slice_encrypt(struct slice *slice, const struct slice *keys, unsigned rounds) {
    xor_slice(slice, &keys[0]);
    for (unsigned round = 1; round <= rounds; round++) {
        slice_sub_bytes(slice);
        shift_rows(slice, false);
        if (round < rounds)
            mix_columns(slice);
        xor_slice(slice, &keys[round]);
    }
}

void slice_decrypt(struct slice *slice, const struct slice *keys, unsigned rounds) {
    for (unsigned round = rounds; round >= 1; round--) {
        xor_slice(slice, &keys[round]);
        if (round < rounds)
            slice_inverse_mix_columns(slice);
        shift_rows(slice, true);
        inverse_sub_bytes(slice);
    }
    xor_slice(slice, &keys[0]);
}

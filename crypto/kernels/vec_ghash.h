/* GHASH field arithmetic on vectors. On byte-reversed blocks, carry-less multiplication applies directly, modulo x^128
 * + x^127 + x^126 + x^121 + 1, if every product is also divided by x^128 (RFC 8452, appendix A). */
#ifndef THRONG_CRYPTO_KERNELS_VEC_GHASH_H
#define THRONG_CRYPTO_KERNELS_VEC_GHASH_H

#include "crypto/kernels/vec.h"

#define FIELD_MODULUS_TOP 0xc2000000U

/* A factor h, precomputed so that a product needs five multiplications instead of six. With k = h / x^64, `lows` holds
 * the low halves of k and h, and `highs` their high halves. */
struct field_factor {
    vec lows, highs;
};

VEC_INLINE vec field_reverse_bytes(vec block) {
    return vec_shuffle(block, VEC_OF(0x0c0d0e0fU, 0x08090a0bU, 0x04050607U, 0x00010203U));
}

/* Divides the field element `x` by the polynomial x^64. */
VEC_INLINE vec field_fold(vec x) {
    return vec_swap_halves(x) ^ vec_clmul_low(x, VEC_OF(0, FIELD_MODULUS_TOP, 0, 0));
}

VEC_INLINE struct field_factor field_prepare_factor(vec h) {
    const vec low_half = VEC_OF(UINT32_MAX, UINT32_MAX, 0, 0);
    vec k = field_fold(h);
    return (struct field_factor){vec_select(low_half, k, vec_swap_halves(h)),
                                 vec_select(low_half, vec_swap_halves(k), h)};
}

VEC_INLINE vec field_multiply(vec x, struct field_factor h) {
    vec low = vec_clmul_low(x, h.lows) ^ vec_clmul_high(x, h.lows);
    vec high = vec_clmul_low(x, h.highs) ^ vec_clmul_high(x, h.highs);
    return field_fold(low) ^ high;
}

/* Converts the GHASH key `block` to this representation: byte-reversed and multiplied by x. */
VEC_INLINE vec field_convert_hash_key(vec block) {
    vec h = field_reverse_bytes(block);
    vec top_bits = (vec)((vec_signed)h >> 31);
    return (h << 1) ^ (vec_shuffle_words(top_bits, 3, 0, 1, 2) & VEC_OF(1, 1, 1, 1)) ^
           (vec_shuffle_words(top_bits, 3, 3, 3, 3) & VEC_OF(0, 0, 0, FIELD_MODULUS_TOP));
}

#endif

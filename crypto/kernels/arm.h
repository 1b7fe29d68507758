/* Implements the operations of vec.h for ARMv8. */
#ifndef THRONG_CRYPTO_KERNELS_ARM_H
#define THRONG_CRYPTO_KERNELS_ARM_H

#include <arm_neon.h>

#include "crypto/kernels/vec.h"

VEC_INLINE vec vec_broadcast(const uint8_t *block) {
    return vec_load(block);
}

VEC_INLINE vec vec_gather(const uint8_t *const pointers[VEC_BLOCKS], size_t offset) {
    return vec_load(pointers[0] + offset);
}

VEC_INLINE void vec_scatter(uint8_t *const pointers[VEC_BLOCKS], size_t offset, vec x) {
    vec_store(pointers[0] + offset, x);
}

VEC_INLINE void vec_transpose_blocks(vec rows[VEC_BLOCKS]) {
    (void)rows;
}

VEC_INLINE vec vec_pin(vec x) {
    __asm__ volatile("" : "+w"(x));
    return x;
}

VEC_INLINE vec vec_swap_halves(vec x) {
    return (vec)vextq_u32((uint32x4_t)x, (uint32x4_t)x, 2);
}

VEC_INLINE vec vec_shuffle(vec x, vec pattern) {
    return (vec)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)pattern);
}

VEC_INLINE vec vec_zip_low(vec a, vec b) {
    return (vec)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
}

VEC_INLINE vec vec_zip_high(vec a, vec b) {
    return (vec)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
}

VEC_INLINE vec_wide vec_multiply_low(vec a, vec b) {
    return (vec_wide)vmull_u32(vget_low_u32((uint32x4_t)a), vget_low_u32((uint32x4_t)b));
}

VEC_INLINE vec_wide vec_multiply_high(vec a, vec b) {
    return (vec_wide)vmull_high_u32((uint32x4_t)a, (uint32x4_t)b);
}

VEC_INLINE vec vec_narrow(vec_wide low, vec_wide high) {
    return (vec)vuzp1q_u32((uint32x4_t)low, (uint32x4_t)high);
}

VEC_INLINE vec vec_clmul_low(vec a, vec b) {
    return (vec)vreinterpretq_u32_p128(vmull_p64(vgetq_lane_p64((poly64x2_t)a, 0), vgetq_lane_p64((poly64x2_t)b, 0)));
}

VEC_INLINE vec vec_clmul_high(vec a, vec b) {
    return (vec)vreinterpretq_u32_p128(vmull_high_p64((poly64x2_t)a, (poly64x2_t)b));
}

VEC_INLINE vec vec_aes_first(vec x, vec key) {
    (void)key;
    return x;
}

VEC_INLINE uint8x16_t add_key_and_substitute(vec x, vec key, bool inverse) {
    return inverse ? vaesdq_u8((uint8x16_t)x, (uint8x16_t)key) : vaeseq_u8((uint8x16_t)x, (uint8x16_t)key);
}

VEC_INLINE vec vec_aes_round(vec x, vec previous_key, vec key, bool inverse) {
    (void)key;
    uint8x16_t substituted = add_key_and_substitute(x, previous_key, inverse);
    return (vec)(inverse ? vaesimcq_u8(substituted) : vaesmcq_u8(substituted));
}

VEC_INLINE vec vec_aes_last(vec x, vec previous_key, vec key, bool inverse) {
    return (vec)add_key_and_substitute(x, previous_key, inverse) ^ key;
}

VEC_INLINE vec vec_inverse_mix_columns(vec x) {
    return (vec)vaesimcq_u8((uint8x16_t)x);
}

#endif

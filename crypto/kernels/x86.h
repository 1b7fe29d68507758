/* Implements the operations of vec.h for x86, with 128-, 256- or 512-bit vectors. */
#ifndef THRONG_CRYPTO_KERNELS_X86_H
#define THRONG_CRYPTO_KERNELS_X86_H

#include "crypto/kernels/vec.h"

#if VEC_BLOCKS == 1
#include <tmmintrin.h>
#include <wmmintrin.h>
#else
#include <immintrin.h>
#endif

VEC_INLINE __m128i load_block(const uint8_t *source) {
    return _mm_loadu_si128((const __m128i_u *)source);
}

VEC_INLINE void store_block(uint8_t *destination, __m128i block) {
    _mm_storeu_si128((__m128i_u *)destination, block);
}

#if VEC_BLOCKS == 1

typedef __m128i native;
#define X86(operation) _mm_##operation
#define X86_AES(operation) _mm_##operation##_si128
#define X86_CLMUL _mm_clmulepi64_si128

VEC_INLINE vec vec_broadcast(const uint8_t *block) {
    return (vec)load_block(block);
}

VEC_INLINE vec vec_gather(const uint8_t *const pointers[VEC_BLOCKS], size_t offset) {
    return (vec)load_block(pointers[0] + offset);
}

VEC_INLINE void vec_scatter(uint8_t *const pointers[VEC_BLOCKS], size_t offset, vec x) {
    store_block(pointers[0] + offset, (native)x);
}

VEC_INLINE void vec_transpose_blocks(vec rows[VEC_BLOCKS]) {
    (void)rows;
}

#elif VEC_BLOCKS == 2

typedef __m256i native;
#define X86(operation) _mm256_##operation
#define X86_AES(operation) _mm256_##operation##_epi128
#define X86_CLMUL _mm256_clmulepi64_epi128

VEC_INLINE vec vec_broadcast(const uint8_t *block) {
    return (vec)_mm256_broadcastsi128_si256(load_block(block));
}

VEC_INLINE vec vec_gather(const uint8_t *const pointers[VEC_BLOCKS], size_t offset) {
    return (vec)_mm256_set_m128i(load_block(pointers[1] + offset), load_block(pointers[0] + offset));
}

VEC_INLINE void vec_scatter(uint8_t *const pointers[VEC_BLOCKS], size_t offset, vec x) {
    store_block(pointers[1] + offset, _mm256_extracti128_si256((native)x, 1));
    store_block(pointers[0] + offset, _mm256_castsi256_si128((native)x));
}

VEC_INLINE void vec_transpose_blocks(vec rows[VEC_BLOCKS]) {
    native a = (native)rows[0], b = (native)rows[1];
    rows[0] = (vec)_mm256_permute2x128_si256(a, b, 0x20);
    rows[1] = (vec)_mm256_permute2x128_si256(a, b, 0x31);
}

#else

typedef __m512i native;
#define X86(operation) _mm512_##operation
#define X86_AES(operation) _mm512_##operation##_epi128
#define X86_CLMUL _mm512_clmulepi64_epi128

VEC_INLINE vec vec_broadcast(const uint8_t *block) {
    return (vec)_mm512_broadcast_i32x4(load_block(block));
}

VEC_INLINE vec vec_gather(const uint8_t *const pointers[VEC_BLOCKS], size_t offset) {
    native x =
        _mm512_castsi256_si512(_mm256_set_m128i(load_block(pointers[1] + offset), load_block(pointers[0] + offset)));
    x = _mm512_inserti32x4(x, load_block(pointers[2] + offset), 2);
    return (vec)_mm512_inserti32x4(x, load_block(pointers[3] + offset), 3);
}

VEC_INLINE void vec_scatter(uint8_t *const pointers[VEC_BLOCKS], size_t offset, vec x) {
    store_block(pointers[3] + offset, _mm512_extracti32x4_epi32((native)x, 3));
    store_block(pointers[2] + offset, _mm512_extracti32x4_epi32((native)x, 2));
    store_block(pointers[1] + offset, _mm512_extracti32x4_epi32((native)x, 1));
    store_block(pointers[0] + offset, _mm512_castsi512_si128((native)x));
}

/* Deinterleaving the sixteen blocks into even and odd ones twice transposes them. */
VEC_INLINE void vec_transpose_blocks(vec rows[VEC_BLOCKS]) {
    enum { EVEN = _MM_SHUFFLE(2, 0, 2, 0), ODD = _MM_SHUFFLE(3, 1, 3, 1) };
    VEC_UNROLL
    for (int pass = 0; pass < 2; pass++) {
        native a = (native)rows[0], b = (native)rows[1], c = (native)rows[2], d = (native)rows[3];
        rows[0] = (vec)_mm512_shuffle_i32x4(a, b, EVEN);
        rows[1] = (vec)_mm512_shuffle_i32x4(c, d, EVEN);
        rows[2] = (vec)_mm512_shuffle_i32x4(a, b, ODD);
        rows[3] = (vec)_mm512_shuffle_i32x4(c, d, ODD);
    }
}

#endif

VEC_INLINE vec vec_pin(vec x) {
    __asm__ volatile("" : "+v"(x));
    return x;
}

VEC_INLINE vec vec_swap_halves(vec x) {
    return (vec)X86(shuffle_epi32)((native)x, _MM_SHUFFLE(1, 0, 3, 2));
}

VEC_INLINE vec vec_shuffle(vec x, vec pattern) {
    return (vec)X86(shuffle_epi8)((native)x, (native)pattern);
}

VEC_INLINE vec vec_zip_low(vec a, vec b) {
    return (vec)X86(unpacklo_epi32)((native)a, (native)b);
}

VEC_INLINE vec vec_zip_high(vec a, vec b) {
    return (vec)X86(unpackhi_epi32)((native)a, (native)b);
}

VEC_INLINE vec_wide vec_multiply_low(vec a, vec b) {
    return (vec_wide)X86(mul_epu32)((native)vec_zip_low(a, a), (native)vec_zip_low(b, b));
}

VEC_INLINE vec_wide vec_multiply_high(vec a, vec b) {
    return (vec_wide)X86(mul_epu32)((native)vec_zip_high(a, a), (native)vec_zip_high(b, b));
}

VEC_INLINE vec vec_narrow(vec_wide low, vec_wide high) {
    typedef float floats __attribute__((vector_size(VEC_BYTES)));
    return (vec)X86(shuffle_ps)((floats)low, (floats)high, _MM_SHUFFLE(2, 0, 2, 0));
}

VEC_INLINE vec vec_clmul_low(vec a, vec b) {
    return (vec)X86_CLMUL((native)a, (native)b, 0x00);
}

VEC_INLINE vec vec_clmul_high(vec a, vec b) {
    return (vec)X86_CLMUL((native)a, (native)b, 0x11);
}

VEC_INLINE vec vec_aes_first(vec x, vec key) {
    return x ^ key;
}

VEC_INLINE vec vec_aes_round(vec x, vec previous_key, vec key, bool inverse) {
    (void)previous_key;
    return (vec)(inverse ? X86_AES(aesdec)((native)x, (native)key) : X86_AES(aesenc)((native)x, (native)key));
}

VEC_INLINE vec vec_aes_last(vec x, vec previous_key, vec key, bool inverse) {
    (void)previous_key;
    return (vec)(inverse ? X86_AES(aesdeclast)((native)x, (native)key) : X86_AES(aesenclast)((native)x, (native)key));
}

VEC_INLINE vec vec_inverse_mix_columns(vec x) {
#if VEC_BLOCKS == 1
    return (vec)_mm_aesimc_si128((native)x);
#else
    /* VAES has no AESIMC, but a last encryption round followed by a decryption round, with zero keys, is equivalent. */
    const vec zero = {0};
    return vec_aes_round(vec_aes_last(x, zero, zero, false), zero, zero, true);
#endif
}

#endif

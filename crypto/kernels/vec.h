/* The SIMD abstraction of the hardware kernels: a vector of VEC_BLOCKS 16-byte blocks, as little-endian 32-bit words.
 * x86.h and arm.h implement the functions declared here. Operations apply to each block independently unless stated
 * otherwise.
 *
 * Before including this file, a kernel defines VEC_BLOCKS and VEC_CHAINS, the number of independent vectors that are
 * interleaved. An AES round has a latency of three or four cycles and a CPU issues up to two per cycle, so eight chains
 * saturate it. */
#ifndef THRONG_CRYPTO_KERNELS_VEC_H
#define THRONG_CRYPTO_KERNELS_VEC_H

#include "crypto/kernel.h"

enum { VEC_BYTES = VEC_BLOCKS * AES_BLOCK_BYTES, BLOCK_WORDS = 4 };

typedef uint32_t vec __attribute__((vector_size(VEC_BYTES)));
typedef int32_t vec_signed __attribute__((vector_size(VEC_BYTES)));
typedef uint64_t vec_wide __attribute__((vector_size(VEC_BYTES)));
typedef int8_t vec_bytes __attribute__((vector_size(VEC_BYTES)));

/* Under a sanitizer, inlining and unrolling would take minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define VEC_INLINE static inline
#define VEC_UNROLL
#else
#define VEC_INLINE static inline __attribute__((always_inline))
#define VEC_UNROLL _Pragma("GCC unroll 16")
#endif

#define FOR_EACH_CHAIN(c) VEC_UNROLL for (size_t c = 0; (c) < VEC_CHAINS; (c)++)
#define FOR_EACH_WORD(w) VEC_UNROLL for (uint32_t w = 0; (w) < BLOCK_WORDS; (w)++)

/* A vector with the given four words in every block. */
#if VEC_BLOCKS == 1
#define VEC_OF(...) ((vec){__VA_ARGS__})
#elif VEC_BLOCKS == 2
#define VEC_OF(...) ((vec){__VA_ARGS__, __VA_ARGS__})
#else
#define VEC_OF(...) ((vec){__VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__})
#endif

/* Loads the 16 bytes at `block` into every block of a vector. */
VEC_INLINE vec vec_broadcast(const uint8_t *block);
/* Loads block i from pointers[i] + `offset`. */
VEC_INLINE vec vec_gather(const uint8_t *const pointers[VEC_BLOCKS], size_t offset);

/* Stores block i of `x` at pointers[i] + `offset`, block 0 last. */
VEC_INLINE void vec_scatter(uint8_t *const pointers[VEC_BLOCKS], size_t offset, vec x);
/* Swaps block j of rows[i] with block i of rows[j]. */
VEC_INLINE void vec_transpose_blocks(vec rows[VEC_BLOCKS]);

/* Returns `x`. An optimization barrier that forces the value into a register at this point. */
VEC_INLINE vec vec_pin(vec x);

/* Returns words 2 3 0 1 of `x`. */
VEC_INLINE vec vec_swap_halves(vec x);
/* Shuffles bytes: each byte of `pattern` is a byte index into `x`, or 0x80 for zero. */
VEC_INLINE vec vec_shuffle(vec x, vec pattern);
/* Returns words a0 b0 a1 b1. */
VEC_INLINE vec vec_zip_low(vec a, vec b);

/* Returns words a2 b2 a3 b3. */
VEC_INLINE vec vec_zip_high(vec a, vec b);
/* Returns the 64-bit products a0 * b0 and a1 * b1. */
VEC_INLINE vec_wide vec_multiply_low(vec a, vec b);

/* Returns the 64-bit products a2 * b2 and a3 * b3. */
VEC_INLINE vec_wide vec_multiply_high(vec a, vec b);
/* Packs the low 32 bits of the 64-bit elements of `low` and then of `high` into four words. */
VEC_INLINE vec vec_narrow(vec_wide low, vec_wide high);
/* Returns the carry-less product of the low 64 bits of `a` and `b`. */
VEC_INLINE vec vec_clmul_low(vec a, vec b);

/* Returns the carry-less product of the high 64 bits of `a` and `b`. */
VEC_INLINE vec vec_clmul_high(vec a, vec b);

/* The initial step of AES. x86 adds the round key at the end of a round and ARM at the start of the next, so
 * intermediate values differ between the architectures, and only a complete cipher gives equal results. */
VEC_INLINE vec vec_aes_first(vec x, vec key);

/* A middle round of AES. x86 adds `key`; ARM adds `previous_key`, that of the preceding step. */
VEC_INLINE vec vec_aes_round(vec x, vec previous_key, vec key, bool inverse);

/* The last round of AES. Both architectures add `key` at its end; ARM also adds `previous_key` first. */
VEC_INLINE vec vec_aes_last(vec x, vec previous_key, vec key, bool inverse);
VEC_INLINE vec vec_inverse_mix_columns(vec x);

VEC_INLINE vec vec_load(const uint8_t *source) {
    vec x;
    memcpy(&x, source, sizeof x);
    return x;
}

VEC_INLINE void vec_store(uint8_t *destination, vec x) {
    memcpy(destination, &x, sizeof x);
}

VEC_INLINE void vec_store_block(uint8_t *destination, vec x) {
    memcpy(destination, &x, AES_BLOCK_BYTES);
}

/* Stores `x` at `destination` immediately. Otherwise the compiler defers a sum and spills each of its terms instead. */
VEC_INLINE void vec_force_store(vec *destination, vec x) {
    *destination = x;
    __asm__ volatile("" : "+m"(*destination) : : "memory");
}

VEC_INLINE vec vec_splat(uint32_t word) {
    return (vec){0} + word;
}

VEC_INLINE vec vec_select(vec mask, vec if_set, vec if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}

/* Returns all ones in each word of `x` that exceeds `bound`. The comparison is signed, so both must be below 2^31. */
VEC_INLINE vec vec_compare_greater(vec x, ptrdiff_t bound) {
    return (vec)((vec_signed)x > (int32_t)bound);
}

/* Swaps word j of x[i] with word i of x[j], converting one block per lane to one vector per word position, or back. */
VEC_INLINE void vec_transpose_words(vec x[BLOCK_WORDS]) {
    VEC_UNROLL
    for (int pass = 0; pass < 2; pass++) {
        vec a = x[0], b = x[1], c = x[2], d = x[3];
        x[0] = vec_zip_low(a, c);
        x[1] = vec_zip_high(a, c);
        x[2] = vec_zip_low(b, d);
        x[3] = vec_zip_high(b, d);
    }
}

enum { ZERO_WORD = -1 };

/* Returns the vec_shuffle byte indexes that select word number `word`, or zero for ZERO_WORD. */
VEC_INLINE uint32_t make_word_pattern(int word) {
    return word == ZERO_WORD ? 0x80808080U : 0x03020100U + 0x04040404U * (uint32_t)word;
}

/* Returns words `a`, `b`, `c` and `d` of `x`. An index of ZERO_WORD yields zero. */
VEC_INLINE vec vec_shuffle_words(vec x, int a, int b, int c, int d) {
    return vec_shuffle(x,
                       VEC_OF(make_word_pattern(a), make_word_pattern(b), make_word_pattern(c), make_word_pattern(d)));
}

#endif

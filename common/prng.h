/* SplitMix64: a fast, seeded, non-cryptographic generator for jitter, load generation and tests. Never use it for
 * keys. */
#ifndef THRONG_COMMON_PRNG_H
#define THRONG_COMMON_PRNG_H

#include <stddef.h>
#include <stdint.h>

struct prng {
    uint64_t state;
};

/* The SplitMix64 finalizer: a bijection in which every bit of `z` affects every output bit. */
static inline uint64_t prng_mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
}

/* Returns the XOR of the two halves of the 128-bit product `a` * `b`. Faster than prng_mix, but it mixes well only if
 * neither factor can be forced to be small. */
static inline uint64_t prng_multiply_fold(uint64_t a, uint64_t b) {
    return a * b ^ (uint64_t)((unsigned __int128)a * b >> 64);
}

/* Returns the next 64 pseudorandom bits. */
static inline uint64_t prng_next(struct prng *prng) {
    return prng_mix(prng->state += 0x9e3779b97f4a7c15U);
}

/* Returns a pseudorandom number from 0 to `bound` - 1. */
static inline uint64_t prng_next_below(struct prng *prng, uint64_t bound) {
    return (uint64_t)(((unsigned __int128)prng_next(prng) * bound) >> 64);
}

/* Fills `out` with `length` pseudorandom bytes. */
static inline void prng_fill(struct prng *prng, void *out, size_t length) {
    uint64_t word = 0;
    for (size_t i = 0; i < length; i++, word >>= 8) {
        if (i % 8 == 0)
            word = prng_next(prng);
        ((uint8_t *)out)[i] = (uint8_t)word;
    }
}

#endif

/* Poly1305 (RFC 8439) on vectors, with a separate key in each 32-bit lane. A number modulo 2^130 - 5 is five 26-bit
 * limbs, least significant first. Between steps a limb may exceed 2^26 by a few hundred. */
#ifndef THRONG_CRYPTO_KERNELS_VEC_POLY1305_H
#define THRONG_CRYPTO_KERNELS_VEC_POLY1305_H

#include "crypto/kernels/vec.h"

enum { POLY_LIMBS = 5, POLY_LIMB_BITS = 26, POLY_LIMB_MASK = (1 << POLY_LIMB_BITS) - 1 };

#define FOR_EACH_LIMB(i) VEC_UNROLL for (size_t i = 0; (i) < POLY_LIMBS; (i)++)

struct poly_key {
    /* The limbs of 5 * r, then the limbs of r, because 2^130 reduces to 5. Limb j of a product is thus the sum over i
     * of limb i times factor[POLY_LIMBS + j - i]. */
    vec factor[2 * POLY_LIMBS];
    vec pad[BLOCK_WORDS];
};

VEC_INLINE void poly_split_limbs(const vec words[BLOCK_WORDS], vec limbs[POLY_LIMBS]) {
    limbs[0] = words[0] & POLY_LIMB_MASK;
    limbs[1] = (words[0] >> 26 | words[1] << 6) & POLY_LIMB_MASK;
    limbs[2] = (words[1] >> 20 | words[2] << 12) & POLY_LIMB_MASK;
    limbs[3] = (words[2] >> 14 | words[3] << 18) & POLY_LIMB_MASK;
    limbs[4] = words[3] >> 8;
}

VEC_INLINE vec poly_multiply_by_five(vec x) {
    return x + (x << 2);
}

VEC_INLINE void poly_set_key(struct poly_key *key, const vec words[2 * BLOCK_WORDS]) {
    vec r[BLOCK_WORDS];
    FOR_EACH_WORD(w) {
        r[w] = words[w] & (w == 0 ? 0x0fffffffU : 0x0ffffffcU);
        key->pad[w] = words[BLOCK_WORDS + w];
    }
    poly_split_limbs(r, key->factor + POLY_LIMBS);
    FOR_EACH_LIMB(i) {
        key->factor[i] = poly_multiply_by_five(key->factor[POLY_LIMBS + i]);
    }
}

/* Adds each limb's carry to the next limb. The top carry wraps around to limb 0, multiplied by 5. */
VEC_INLINE void poly_add_carries(vec limbs[POLY_LIMBS], const vec carries[POLY_LIMBS]) {
    FOR_EACH_LIMB(i) {
        limbs[i] += i == 0 ? poly_multiply_by_five(carries[POLY_LIMBS - 1]) : carries[i - 1];
    }
}

/* Adds a full `block` to `hash` and multiplies by r. The sum's limbs are about 2^27 and r's top limb is below 2^20, so
 * every carry, even the one multiplied by 5, is below 21 * 2^27 and fits in a word. */
VEC_INLINE void poly_absorb(vec hash[POLY_LIMBS], const struct poly_key *key, const vec block[BLOCK_WORDS]) {
    vec sum[POLY_LIMBS], carries[POLY_LIMBS];
    poly_split_limbs(block, sum);
    sum[4] |= 1U << 24;
    FOR_EACH_LIMB(i) {
        sum[i] += hash[i];
    }
    FOR_EACH_LIMB(j) {
        vec_wide low = {0}, high = {0};
        FOR_EACH_LIMB(i) {
            low += vec_multiply_low(sum[i], key->factor[POLY_LIMBS + j - i]);
            high += vec_multiply_high(sum[i], key->factor[POLY_LIMBS + j - i]);
        }
        hash[j] = vec_pin(vec_narrow(low, high) & POLY_LIMB_MASK);
        carries[j] = vec_pin(vec_narrow(low >> POLY_LIMB_BITS, high >> POLY_LIMB_BITS));
    }
    poly_add_carries(hash, carries);
    FOR_EACH_LIMB(i) {
        carries[i] = hash[i] >> POLY_LIMB_BITS;
        hash[i] &= POLY_LIMB_MASK;
    }
    poly_add_carries(hash, carries);
}

/* Reduces `hash`, adds the pad and writes `tag`. `hash` is below twice the modulus, so one conditional subtraction
 * suffices, which is an addition of 5 in the low 128 bits. */
VEC_INLINE void poly_finish(const vec hash[POLY_LIMBS], const struct poly_key *key, vec tag[BLOCK_WORDS]) {
    vec exceeds_modulus = vec_splat(5), limbs[POLY_LIMBS];
    FOR_EACH_LIMB(i) {
        exceeds_modulus = (exceeds_modulus + hash[i]) >> POLY_LIMB_BITS;
    }
    poly_split_limbs(key->pad, limbs);
    vec carry = poly_multiply_by_five(exceeds_modulus);
    FOR_EACH_LIMB(i) {
        limbs[i] += hash[i] + carry;
        carry = limbs[i] >> POLY_LIMB_BITS;
        limbs[i] &= POLY_LIMB_MASK;
    }
    FOR_EACH_WORD(w) {
        tag[w] = limbs[w] >> 6 * w | limbs[w + 1] << (POLY_LIMB_BITS - 6 * w);
    }
}

#endif

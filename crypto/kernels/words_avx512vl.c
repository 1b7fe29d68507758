/* Phelix and ChaCha20-Poly1305 in eight lanes, using AVX-512VL's rotate instruction and additional registers. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 2
#define VEC_CHAINS 4
#include "crypto/kernels/x86.h"

#include "crypto/kernels/group_chacha.h"
#include "crypto/kernels/group_phelix.h"

const struct word_lane_ops words_avx512vl = {PHELIX_GROUP, CHACHA_GROUP};
#endif

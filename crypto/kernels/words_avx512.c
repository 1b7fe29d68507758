/* Phelix and ChaCha20-Poly1305 in sixteen lanes of AVX-512. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 4
#define VEC_CHAINS 4
#include "crypto/kernels/x86.h"

#include "crypto/kernels/group_chacha.h"
#include "crypto/kernels/group_phelix.h"

const struct word_lane_ops words_avx512 = {PHELIX_GROUP, CHACHA_GROUP};
#endif

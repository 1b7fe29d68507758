/* Phelix and ChaCha20-Poly1305 in four lanes of NEON. */
#include "crypto/kernel.h"

#ifdef __AARCH64EL__
#define VEC_BLOCKS 1
#define VEC_CHAINS 4
#include "crypto/kernels/arm.h"

#include "crypto/kernels/group_chacha.h"
#include "crypto/kernels/group_phelix.h"

const struct word_lane_ops words_neon = {PHELIX_GROUP, CHACHA_GROUP};
#endif

/* Phelix and ChaCha20-Poly1305 in four lanes of SSSE3. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 1
#define VEC_CHAINS 4
#include "crypto/kernels/x86.h"

#include "crypto/kernels/group_chacha.h"
#include "crypto/kernels/group_phelix.h"

const struct word_lane_ops words_ssse3 = {PHELIX_GROUP, CHACHA_GROUP};
#endif

/* The kernel for ARMv8's AES, PMULL and NEON. */
#include "crypto/kernel.h"

#ifdef __AARCH64EL__
#define VEC_BLOCKS 1
#define VEC_CHAINS 8
#include "crypto/kernels/arm.h"

#include "crypto/kernels/vector_kernel.h"

const struct kernel kernel_armv8 = VECTOR_KERNEL("armv8", words_neon);
#endif

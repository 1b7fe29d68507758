/* The kernel for AES-NI with AVX (VEX) encoding, which eliminates most register moves. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 1
#define VEC_CHAINS 8
#include "crypto/kernels/x86.h"

#include "crypto/kernels/vector_kernel.h"

const struct kernel kernel_aesni_avx2 = VECTOR_KERNEL("aesni-avx2", words_avx2);
#endif

/* The kernel for VAES and VPCLMULQDQ with AVX-512. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 4
#define VEC_CHAINS 4
#include "crypto/kernels/x86.h"

#include "crypto/kernels/vector_kernel.h"

const struct kernel kernel_vaes512 = VECTOR_KERNEL("vaes512", words_avx512);
#endif

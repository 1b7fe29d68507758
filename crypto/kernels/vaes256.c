/* The kernel for VAES and VPCLMULQDQ with AVX2. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 2
#define VEC_CHAINS 8
#include "crypto/kernels/x86.h"

#include "crypto/kernels/vector_kernel.h"

const struct kernel kernel_vaes256 = VECTOR_KERNEL("vaes256", words_avx2);
#endif

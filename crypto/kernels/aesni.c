/* The kernel for AES-NI, PCLMULQDQ and SSSE3. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 1
#define VEC_CHAINS 8
#include "crypto/kernels/x86.h"

#include "crypto/kernels/vector_kernel.h"

const struct kernel kernel_aesni = VECTOR_KERNEL("aesni", words_ssse3);
#endif

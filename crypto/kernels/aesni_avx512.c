/* The kernels for AES-NI with AVX-512 but no VAES, which gives twice the registers and three-way XOR. The two differ
 * only in the vector width of Phelix and ChaCha20-Poly1305. */
#include "crypto/kernel.h"

#ifdef __x86_64__
#define VEC_BLOCKS 1
#define VEC_CHAINS 8
#include "crypto/kernels/x86.h"

#include "crypto/kernels/vector_kernel.h"

const struct kernel kernel_aesni_avx512vl = VECTOR_KERNEL("aesni-avx512vl", words_avx512vl);
const struct kernel kernel_aesni_avx512 = VECTOR_KERNEL("aesni-avx512", words_avx512);
#endif

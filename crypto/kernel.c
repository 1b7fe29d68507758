/* CPU feature detection and kernel selection. This file is compiled for the baseline instruction set. */
#include "crypto/kernel.h"

#include <stdatomic.h>
#include <stdio.h>
#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_aesni(void) {
    return __builtin_cpu_supports("aes") && __builtin_cpu_supports("pclmul") && __builtin_cpu_supports("ssse3");
}

/* The builtin reports AVX2 and AVX-512 only if the operating system also saves their registers. */
static bool has_aesni_avx2(void) {
    return has_aesni() && __builtin_cpu_supports("avx2");
}

static bool has_aesni_avx512(void) {
    return has_aesni_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_vaes256(void) {
    unsigned a, b, c, d;
    return has_aesni_avx2() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c & bit_VAES) && (c & bit_VPCLMULQDQ);
}

static bool has_vaes512(void) {
    return has_aesni_avx512() && has_vaes256();
}
#elif defined(__AARCH64EL__)
#include <sys/auxv.h>

static bool has_armv8(void) {
    const unsigned long required_features = HWCAP_ASIMD | HWCAP_AES | HWCAP_PMULL;
    return (getauxval(AT_HWCAP) & required_features) == required_features;
}
#endif

static const struct {
    const struct kernel *kernel;
    bool (*is_supported)(void); /* NULL if every CPU supports the kernel */
} kernels_fastest_first[] = {
#if defined(__x86_64__)
    {&kernel_vaes512, has_vaes512},
    {&kernel_vaes256, has_vaes256},
    {&kernel_aesni_avx512vl, has_aesni_avx512}, /* on these CPUs, 512-bit instructions slow all other code */
    {&kernel_aesni_avx512, has_aesni_avx512},
    {&kernel_aesni_avx2, has_aesni_avx2},
    {&kernel_aesni, has_aesni},
#elif defined(__AARCH64EL__)
    {&kernel_armv8, has_armv8},
#endif
    {&kernel_portable, NULL},
};

/* Returns the state of kernel `index`, testing it on first use, so a short-lived command runs only one self-test.
 * Racing threads compute the same result. */
static enum kernel_state get_kernel_state(size_t index) {
    static _Atomic enum kernel_state states[COUNT_OF(kernels_fastest_first)];
    enum kernel_state state = atomic_load_explicit(&states[index], memory_order_relaxed);
    if (state != KERNEL_UNTESTED)
        return state;
    if (kernels_fastest_first[index].is_supported != NULL && !kernels_fastest_first[index].is_supported())
        state = KERNEL_UNSUPPORTED;
    else
        state = kernel_self_test(kernels_fastest_first[index].kernel) ? KERNEL_USABLE : KERNEL_FAILED;
    atomic_store_explicit(&states[index], state, memory_order_relaxed);
    return state;
}

const struct kernel *kernel_get_usable(size_t index) {
    for (size_t i = 0; i < COUNT_OF(kernels_fastest_first); i++)
        if (get_kernel_state(i) == KERNEL_USABLE && index-- == 0)
            return kernels_fastest_first[i].kernel;
    return NULL;
}

const struct kernel *kernel_find_by_name(const char *name, struct error *error) {
    bool is_auto = strcasecmp(name, "auto") == 0;
    const char *reason = "does not exist";
    for (size_t i = 0; i < COUNT_OF(kernels_fastest_first); i++) {
        if (!is_auto && strcasecmp(name, kernels_fastest_first[i].kernel->name) != 0)
            continue;
        if (get_kernel_state(i) == KERNEL_USABLE)
            return kernels_fastest_first[i].kernel;
        reason =
            get_kernel_state(i) == KERNEL_FAILED ? "failed its self-test" : "needs instructions that this CPU lacks";
    }

    char choices[ERROR_TEXT_MAX] = "";
    size_t length = 0;
    for (size_t i = 0; kernel_get_usable(i) != NULL; i++)
        length += (size_t)snprintf(choices + length, sizeof choices - length, ", %s", kernel_get_usable(i)->name);
    if (length == 0)
        error_format(error, "every cipher kernel failed its self-test; the build or the CPU is faulty");
    else
        error_format(error, "the kernel \"%.40s\" %s; choose from auto%s", name, reason, choices);
    return NULL;
}

const char *kernel_get_name(const struct kernel *kernel) {
    return kernel->name;
}

const struct kernel *kernel_get_compiled(size_t index, enum kernel_state *state) {
    if (index >= COUNT_OF(kernels_fastest_first))
        return NULL;
    *state = get_kernel_state(index);
    return kernels_fastest_first[index].kernel;
}

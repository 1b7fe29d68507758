/* Defines a struct kernel from the vec.h operations of the including file's instruction set. */
#ifndef THRONG_CRYPTO_KERNELS_VECTOR_KERNEL_H
#define THRONG_CRYPTO_KERNELS_VECTOR_KERNEL_H

#include "crypto/kernels/group_cbc.h"
#include "crypto/kernels/group_cloc.h"
#include "crypto/kernels/one_key.h"

#define VECTOR_KERNEL(kernel_get_name, words)                                                                          \
    {                                                                                                                  \
        .name = (kernel_get_name),                                                                                     \
        .expand = one_key_expand,                                                                                      \
        .invert = one_key_invert,                                                                                      \
        .encrypt = one_key_encrypt,                                                                                    \
        .cbc_encrypt = one_key_cbc_encrypt,                                                                            \
        .cbc_decrypt = one_key_cbc_decrypt,                                                                            \
        .ghash = one_key_ghash,                                                                                        \
        .groups =                                                                                                      \
            {                                                                                                          \
                [SUITE_SCHEME0] = &cbc_group,                                                                          \
                [SUITE_SCHEME1] = &cbc_group,                                                                          \
                [SUITE_SCHEME2] = &cbc_group,                                                                          \
                [SUITE_SCHEME_S] = &cbc_group,                                                                         \
                [SUITE_PHELIX] = &(words).phelix,                                                                      \
                [SUITE_CLOC] = &cloc_group,                                                                            \
                [SUITE_CHACHA20POLY1305] = &(words).chacha,                                                            \
            },                                                                                                         \
    }

#endif

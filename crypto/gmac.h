/* GMAC in two steps, so that one cipher call yields a record's IV, hash key and tag mask. */
#ifndef THRONG_CRYPTO_GMAC_H
#define THRONG_CRYPTO_GMAC_H

#include "crypto/kernel.h"

/* Indexes into gmac.blocks. Block i is E(nonce || i as 32 bits), except that the hash key is E(0). */
enum { GMAC_HASH_KEY, GMAC_TAG_MASK, GMAC_RECORD_IV };

struct gmac {
    uint8_t blocks[KERNEL_PARALLEL_BLOCKS][AES_BLOCK_BYTES];
};

/* Computes the hash key, tag mask and record IV for `nonce` under the AES `schedule`. */
void gmac_start(struct gmac *gmac, const struct kernel *kernel, const uint8_t *schedule, unsigned rounds,
                const uint8_t nonce[GMAC_NONCE_BYTES]);

/* Writes the GMAC of `data` to `tag`. `gmac` must come from gmac_start. */
void gmac_finish(const struct gmac *gmac, const struct kernel *kernel, const uint8_t *data, size_t data_bytes,
                 uint8_t tag[AES_BLOCK_BYTES]);

#endif

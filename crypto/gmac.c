#include "crypto/gmac.h"

void gmac_start(struct gmac *gmac, const struct kernel *kernel, const uint8_t *schedule, unsigned rounds,
                const uint8_t nonce[GMAC_NONCE_BYTES]) {
    *gmac = (struct gmac){0};
    for (uint32_t counter = GMAC_TAG_MASK; counter <= GMAC_RECORD_IV; counter++) {
        memcpy(gmac->blocks[counter], nonce, GMAC_NONCE_BYTES);
        store_be32(gmac->blocks[counter] + GMAC_NONCE_BYTES, counter);
    }
    kernel->encrypt(schedule, rounds, gmac->blocks);
}

void gmac_finish(const struct gmac *gmac, const struct kernel *kernel, const uint8_t *data, size_t data_bytes,
                 uint8_t tag[AES_BLOCK_BYTES]) {
    uint8_t state[AES_BLOCK_BYTES] = {0};
    uint8_t final_blocks[2][AES_BLOCK_BYTES] = {0}; /* any padded partial block, then the length in bits */
    size_t tail_bytes = data_bytes % AES_BLOCK_BYTES;
    size_t tail_blocks = tail_bytes > 0;
    if (tail_bytes > 0)
        memcpy(final_blocks[0], data + data_bytes - tail_bytes, tail_bytes);
    store_be64(final_blocks[tail_blocks], (uint64_t)data_bytes * 8);

    kernel->ghash(gmac->blocks[GMAC_HASH_KEY], state, data, data_bytes / AES_BLOCK_BYTES);
    kernel->ghash(gmac->blocks[GMAC_HASH_KEY], state, (const uint8_t *)final_blocks, tail_blocks + 1);
    for (size_t i = 0; i < AES_BLOCK_BYTES; i++)
        state[i] ^= gmac->blocks[GMAC_TAG_MASK][i];
    memcpy(tag, state, sizeof state);
}

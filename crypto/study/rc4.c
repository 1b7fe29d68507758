#include "crypto/study/rc4.h"

void rc4_init(struct rc4 *rc4, const uint8_t secret[BASE_KEY_BYTES], size_t drop_bytes) {
    for (unsigned i = 0; i < sizeof rc4->state; i++)
        rc4->state[i] = (uint8_t)i;
    for (unsigned i = 0, j = 0; i < sizeof rc4->state; i++) {
        uint8_t swapped = rc4->state[i];
        j = (j + swapped + secret[i % BASE_KEY_BYTES]) & 0xff;
        rc4->state[i] = rc4->state[j];
        rc4->state[j] = swapped;
    }
    rc4->i = rc4->j = 0;
    uint8_t discarded[256];
    for (; drop_bytes > 0; drop_bytes -= MIN(drop_bytes, sizeof discarded))
        rc4_generate(rc4, discarded, MIN(drop_bytes, sizeof discarded));
}

void rc4_generate(struct rc4 *restrict rc4, uint8_t *restrict out, size_t length) {
    uint8_t i = rc4->i, j = rc4->j;
    for (size_t offset = 0; offset < length; offset++) {
        uint8_t first = rc4->state[++i], second = rc4->state[j += first];
        rc4->state[i] = second;
        rc4->state[j] = first;
        out[offset] = rc4->state[(uint8_t)(first + second)];
    }
    rc4->i = i;
    rc4->j = j;
}

#ifndef THRONG_CRYPTO_STUDY_SBOXES_H
#define THRONG_CRYPTO_STUDY_SBOXES_H

#include <stdint.h>

extern const uint8_t camellia_s1[256];
extern const uint8_t misty1_s7[128];
extern const uint16_t misty1_s9[512];

#endif

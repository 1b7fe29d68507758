/* The eight kinds of data on which NIST tested the AES finalists for randomness, for any block length. */
#ifndef THRONG_CRYPTO_STUDY_SAMPLES_H
#define THRONG_CRYPTO_STUDY_SAMPLES_H

#include "common/prng.h"
#include "crypto/study/elastic.h"

enum sample_kind {
    SAMPLE_KEY_AVALANCHE,
    SAMPLE_PLAINTEXT_AVALANCHE,
    SAMPLE_CORRELATION,
    SAMPLE_CBC,
    SAMPLE_SPARSE_PLAINTEXTS,
    SAMPLE_DENSE_PLAINTEXTS,
    SAMPLE_SPARSE_KEYS,
    SAMPLE_DENSE_KEYS,
    SAMPLE_KIND_COUNT
};

/* A 64-bit block has only 2,081 values with at most two bits set, which is just enough to fill a sample. */
enum { SAMPLE_BYTES = 16384 };

extern const char *const sample_names[SAMPLE_KIND_COUNT];

struct sample_source {
    struct elastic_params params; /* must be valid for elastic_set_key */
    bool use_base_cipher;         /* use the unmodified cipher; params.bits must be its block size */
};

/* Fills `out` with one sequence of `kind`, concatenating blocks without padding bits. Random keys and plaintexts come
 * from `prng`. */
void sample_generate(struct sample_source source, enum sample_kind kind, struct prng *prng, uint8_t out[SAMPLE_BYTES]);

#endif

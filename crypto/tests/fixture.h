/* Seeded batches of records for the tests. Every key, plaintext and record is in a heap allocation of its exact
 * size. */
#ifndef THRONG_CRYPTO_TESTS_FIXTURE_H
#define THRONG_CRYPTO_TESTS_FIXTURE_H

#include "common/testing.h"
#include "crypto/job.h"
#include "crypto/kernel.h"

#define FOR_EACH_KERNEL(k)                                                                                             \
    for (size_t kernel_index = 0; kernel_get_usable(kernel_index) != NULL; kernel_index++)                             \
        for (const struct kernel *(k) = kernel_get_usable(kernel_index); (k) != NULL; (k) = NULL)

enum { FIXTURE_SHARED_KEYS = 3 };

struct fixture {
    const struct suite *suite;
    size_t count;
    struct suite_job *jobs; /* ready to seal; about half of them in place */
    uint8_t **plaintexts;   /* each job's plaintext */
    uint8_t *shared_keys[FIXTURE_SHARED_KEYS];
};

/* Creates `count` jobs with the given plaintext `lengths`. Deterministic; only keys and plaintexts depend on `seed`.
 * Release the result with fixture_free. */
struct fixture fixture_create(const struct suite *suite, const size_t *lengths, size_t count, uint64_t seed);
void fixture_free(struct fixture *fixture);

/* Returns the record size of job `job_index`. */
size_t fixture_get_record_bytes(const struct fixture *fixture, size_t job_index);

/* cmocka group setup: initializes libsodium, prints which kernels run and which are skipped, and fails if a kernel
 * fails its self-test. */
int fixture_set_up(void **state);

#endif

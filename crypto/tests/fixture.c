#include "crypto/tests/fixture.h"

#include <sodium.h>
#include <stdlib.h>

static uint8_t *alloc_random_bytes(struct prng *prng, size_t bytes) {
    uint8_t *block = malloc(MAX(bytes, 1));
    assert_non_null(block);
    prng_fill(prng, block, bytes);
    return block;
}

struct fixture fixture_create(const struct suite *suite, const size_t *lengths, size_t count, uint64_t seed) {
    struct prng secret_prng = {seed}, public_prng = {count};
    struct fixture fixture = {suite, count, calloc(count, sizeof *fixture.jobs), calloc(count, sizeof(uint8_t *)), {0}};
    uint8_t key[SUITE_MAX_KEY_BYTES];
    for (size_t i = 0; i < FIXTURE_SHARED_KEYS; i++) {
        prng_fill(&secret_prng, key, sizeof key);
        fixture.shared_keys[i] = alloc_random_bytes(&public_prng, SUITE_SHARED_STORED_BYTES);
        suite_store_shared_key(key, fixture.shared_keys[i]);
    }
    for (size_t i = 0; i < count; i++) {
        prng_fill(&secret_prng, key, sizeof key);
        uint8_t *stored = alloc_random_bytes(&public_prng, suite->stored_bytes);
        suite_store_key(suite, key, stored); /* any bytes are a valid serial */
        uint8_t *record = alloc_random_bytes(&public_prng, suite_get_record_bytes(suite, lengths[i]));
        store_be16(record + JOB_LENGTH_OFFSET, (uint16_t)lengths[i]);
        const uint8_t *shared_key = suite_has_key_groups(suite)
                                        ? fixture.shared_keys[prng_next_below(&public_prng, FIXTURE_SHARED_KEYS)]
                                        : NULL;
        struct suite_job *job = &fixture.jobs[i];
        *job = (struct suite_job){.key = stored, .shared_key = shared_key, .record = record};
        job->plaintext = fixture.plaintexts[i] =
            alloc_random_bytes(&secret_prng, job_get_block_count(job) * AES_BLOCK_BYTES);
        if (prng_next_below(&public_prng, 2) == 0)
            job->plaintext = memcpy(job_get_body(job), job->plaintext, lengths[i]);
    }
    return fixture;
}

void fixture_free(struct fixture *fixture) {
    for (size_t i = 0; i < fixture->count; i++) {
        free((void *)fixture->jobs[i].key);
        free(fixture->jobs[i].record);
        free(fixture->plaintexts[i]);
    }
    for (size_t i = 0; i < FIXTURE_SHARED_KEYS; i++)
        free(fixture->shared_keys[i]);
    free(fixture->jobs);
    free(fixture->plaintexts);
}

size_t fixture_get_record_bytes(const struct fixture *fixture, size_t job_index) {
    return suite_get_record_bytes(fixture->suite, job_get_plaintext_bytes(&fixture->jobs[job_index]));
}

int fixture_set_up(void **state) {
    (void)state;
    static const char *const state_descriptions[] = {
        [KERNEL_USABLE] = "runs",
        [KERNEL_UNSUPPORTED] = "is SKIPPED: this CPU lacks its instructions",
        [KERNEL_FAILED] = "FAILED its self-test",
    };
    bool ready = sodium_init() >= 0;
    const struct kernel *kernel;
    enum kernel_state test_result;
    for (size_t i = 0; (kernel = kernel_get_compiled(i, &test_result)) != NULL; i++) {
        print_message("kernel %s %s\n", kernel->name, state_descriptions[test_result]);
        ready = ready && test_result != KERNEL_FAILED;
    }
    return ready ? 0 : -1;
}

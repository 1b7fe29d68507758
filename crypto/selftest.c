/* The kernel self-test. It detects a faulty compiler, CPU or emulator; the test vectors cover correctness in depth. */
#include <sodium.h>

#include "common/prng.h"
#include "crypto/job.h"
#include "crypto/kernel.h"

enum {
    JOB_COUNT = KERNEL_MAX_LANES + 1, /* a full group with one key per lane, then one long record */
    SHORT_BYTES = 24,                 /* plus the lane index */
    LONG_BYTES = 530,
    RECORDS_BYTES = 2048,
};

struct self_test {
    uint8_t keys[SUITE_MAX_KEY_BYTES + JOB_COUNT]; /* the key of job i starts at offset i */
    uint8_t plaintext[LONG_BYTES + AES_BLOCK_BYTES];
    uint8_t schedules[2][AES_SCHEDULE_BYTES];
    uint8_t records[RECORDS_BYTES];
    struct suite_job jobs[JOB_COUNT];
};

/* Writes the record headers and jobs of `test` for `suite`. Returns the total size of the records in bytes. */
static size_t prepare_jobs(struct self_test *test, const struct suite *suite) {
    uint8_t *record = test->records;
    for (size_t i = 0; i < JOB_COUNT; i++) {
        size_t plaintext_bytes = i < KERNEL_MAX_LANES ? SHORT_BYTES + i : LONG_BYTES;
        const uint8_t *schedule = test->schedules[i % 2];
        memcpy(record, test->plaintext + i, SUITE_HEADER_BYTES);
        store_be16(record + JOB_LENGTH_OFFSET, (uint16_t)plaintext_bytes);
        test->jobs[i] = (struct suite_job){suite->id == SUITE_SCHEME1 ? schedule : test->keys + i, schedule, record,
                                           test->plaintext, false};
        record += suite_get_record_bytes(suite, plaintext_bytes);
    }
    return (size_t)(record - test->records);
}

/* Corrupts the second record and opens all records. Returns true if only that one is rejected and the others decrypt
 * correctly. */
static bool check_open(struct self_test *test, const struct kernel *kernel, const struct suite *suite) {
    const size_t corrupt_index = 1;
    test->jobs[corrupt_index + 1].record[-1] ^= 1; /* last byte of its tag */
    suite_open(kernel, suite, test->jobs, KERNEL_MAX_LANES);
    suite_open(kernel, suite, test->jobs + KERNEL_MAX_LANES, 1);
    for (size_t i = 0; i < JOB_COUNT; i++) {
        const struct suite_job *job = &test->jobs[i];
        bool is_decrypted = memcmp(job_get_body(job), test->plaintext, job_get_plaintext_bytes(job)) == 0;
        if (job->valid != (i != corrupt_index) || is_decrypted != job->valid)
            return false;
    }
    return true;
}

bool kernel_self_test(const struct kernel *kernel) {
    /* BLAKE2b-128 of all sealed records, as produced by every kernel that passes the test vectors. */
    static const uint8_t expected[] = {0x17, 0x43, 0x6e, 0xde, 0x1b, 0x73, 0x6e, 0x56,
                                       0x02, 0x84, 0x17, 0xde, 0xe2, 0xe2, 0xe3, 0xb1};
    struct self_test test;
    struct prng prng = {0};
    prng_fill(&prng, test.keys, sizeof test.keys);
    prng_fill(&prng, test.plaintext, sizeof test.plaintext);
    for (size_t i = 0; i < COUNT_OF(test.schedules); i++)
        schedule_expand_both(kernel, test.keys + i, AES256_ROUNDS, test.schedules[i]);

    crypto_generichash_state hash;
    crypto_generichash_init(&hash, NULL, 0, sizeof expected);
    for (unsigned id = SUITE_SCHEME1; id < SUITE_ID_END; id++) {
        const struct suite *suite = suite_get_relay_variant(suite_find_by_id(id));
        size_t bytes = prepare_jobs(&test, suite);
        suite_seal(kernel, suite, test.jobs, KERNEL_MAX_LANES);
        suite_seal(kernel, suite, test.jobs + KERNEL_MAX_LANES, 1);
        crypto_generichash_update(&hash, test.records, bytes);
        if (!check_open(&test, kernel, suite))
            return false;
    }
    uint8_t digest[sizeof expected];
    crypto_generichash_final(&hash, digest, sizeof digest);
    return memcmp(digest, expected, sizeof digest) == 0;
}

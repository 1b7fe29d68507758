#include "loadtest/research/ciphers/workload.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "common/bytes.h"
#include "loadtest/report/text.h"

enum {
    KEYS_PER_GROUP = 4096, /* the relay's default */
    HUGE_PAGE_BYTES = 2 << 20,
    LENGTH_OFFSET = 2,
};

static uint8_t *alloc_aligned(size_t alignment, size_t bytes) {
    return exit_if_null(aligned_alloc(alignment, roundup(bytes, alignment)));
}

struct keyring keyring_new(const struct suite *suite, size_t count) {
    size_t key_bytes = suite->stored_bytes, key_group_count = howmany(count, KEYS_PER_GROUP);
    size_t bytes = (count * key_bytes / HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES;
    struct keyring keyring = {suite, count, alloc_aligned(HUGE_PAGE_BYTES, bytes),
                              alloc_aligned(CACHE_LINE_BYTES, key_group_count * SUITE_SHARED_STORED_BYTES)};
    madvise(keyring.keys, bytes, MADV_HUGEPAGE); /* as the relay does */

    struct prng prng = {suite->id};
    uint8_t key[SUITE_MAX_KEY_BYTES];
    for (size_t i = 0; i < KEYRING_DISTINCT_KEYS; i++) {
        prng_fill(&prng, key, sizeof key);
        suite_store_key(suite, key, keyring.keys + i * key_bytes);
    }
    for (size_t i = KEYRING_DISTINCT_KEYS; i < count; i++)
        memcpy(keyring.keys + i * key_bytes, keyring.keys + i % KEYRING_DISTINCT_KEYS * key_bytes, key_bytes);
    prng_fill(&prng, key, sizeof key);
    for (size_t i = 0; i < key_group_count; i++)
        suite_store_shared_key(key, keyring.key_groups + i * SUITE_SHARED_STORED_BYTES);
    return keyring;
}

void keyring_free(struct keyring *keyring) {
    free(keyring->keys);
    free(keyring->key_groups);
}

/* Fills `jobs` with random key slots. The key of record i always has the same value. */
static void pick_keys(const struct cipher_workload *workload, uint8_t *records,
                      struct suite_job jobs[WORKLOAD_RECORDS]) {
    const struct keyring keyring = *workload->keyring;
    const size_t key_bytes = keyring.suite->stored_bytes, stride = workload->stride;
    const uint8_t *plaintext = workload->plaintext;
    struct prng prng = *workload->prng;
    for (size_t i = 0; i < WORKLOAD_RECORDS; i++) {
        size_t slot = prng_next_below(&prng, keyring.count / KEYRING_DISTINCT_KEYS) * KEYRING_DISTINCT_KEYS +
                      i % KEYRING_DISTINCT_KEYS;
        jobs[i].key = keyring.keys + slot * key_bytes;
        jobs[i].shared_key = keyring.key_groups + slot / KEYS_PER_GROUP * SUITE_SHARED_STORED_BYTES;
        jobs[i].record = records + i * stride;
        jobs[i].plaintext = plaintext + i * stride;
    }
    *workload->prng = prng;
}

void workload_seal(void *context) {
    struct cipher_workload *workload = context;
    struct suite_job jobs[WORKLOAD_RECORDS];
    pick_keys(workload, workload->sealed, jobs);
    if (workload->library == NULL) {
        suite_seal(workload->kernel, workload->keyring->suite, jobs, WORKLOAD_RECORDS);
        return;
    }
    for (size_t i = 0; i < WORKLOAD_RECORDS; i++)
        workload->failed |= !workload->library->seal(jobs[i].key, jobs[i].record, jobs[i].plaintext, workload->size);
}

void workload_open(void *context) {
    struct cipher_workload *workload = context;
    struct suite_job jobs[WORKLOAD_RECORDS];
    pick_keys(workload, workload->opened, jobs);
    if (workload->library == NULL) {
        memcpy(workload->opened, workload->sealed, WORKLOAD_RECORDS * workload->stride);
        suite_open(workload->kernel, workload->keyring->suite, jobs, WORKLOAD_RECORDS);
    } else {
        for (size_t i = 0; i < WORKLOAD_RECORDS; i++)
            jobs[i].valid = workload->library->open(jobs[i].key, workload->sealed + i * workload->stride,
                                                    jobs[i].record + SUITE_HEADER_BYTES, workload->size);
    }
    bool valid = true;
    for (size_t i = 0; i < WORKLOAD_RECORDS; i++)
        valid &= jobs[i].valid;
    workload->failed |= !valid;
}

void workload_init(struct cipher_workload *workload) {
    workload->stride = suite_get_record_bytes(workload->keyring->suite, workload->size);
    size_t bytes = WORKLOAD_RECORDS * workload->stride;
    workload->plaintext = alloc_aligned(CACHE_LINE_BYTES, bytes);
    workload->sealed = alloc_aligned(CACHE_LINE_BYTES, bytes);
    workload->opened = alloc_aligned(CACHE_LINE_BYTES, bytes);
    workload->failed = false;
    prng_fill(workload->prng, workload->plaintext, bytes);
    memset(workload->opened, 0, bytes);
    for (size_t offset = 0; offset < bytes; offset += workload->stride) {
        prng_fill(workload->prng, workload->sealed + offset, SUITE_HEADER_BYTES);
        store_be16(workload->sealed + offset + LENGTH_OFFSET, (uint16_t)workload->size);
    }
    workload_seal(workload);
}

bool workload_finish(struct cipher_workload *workload) {
    workload_open(workload);
    bool ok = !workload->failed;
    for (size_t offset = 0; offset < WORKLOAD_RECORDS * workload->stride; offset += workload->stride)
        ok &= memcmp(workload->opened + offset + SUITE_HEADER_BYTES, workload->plaintext + offset, workload->size) == 0;
    free(workload->plaintext);
    free(workload->sealed);
    free(workload->opened);
    return ok;
}

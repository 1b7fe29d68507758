#include "loadtest/research/modes/tested_cipher.h"

#include <stdlib.h>

#include "common/prng.h"
#include "loadtest/report/text.h"

enum {
    RECORD_PLAINTEXT_BYTES = 32768, /* a suite splits a longer message into records */
    RECORD_BYTES = SUITE_HEADER_BYTES + RECORD_PLAINTEXT_BYTES + SUITE_TAG_BYTES,
    BATCH_RECORDS = 16,
    HEADER_LENGTH_OFFSET = 2,
    HEADER_SEQUENCE_OFFSET = 8,
};

static size_t count_records(const struct cipher_buffers *buffers) {
    return howmany(buffers->size, RECORD_PLAINTEXT_BYTES);
}

static size_t get_record_length(const struct cipher_buffers *buffers, size_t record) {
    return MIN(buffers->size - record * RECORD_PLAINTEXT_BYTES, (size_t)RECORD_PLAINTEXT_BYTES);
}

struct cipher_buffers cipher_buffers_new(size_t size) {
    struct cipher_buffers buffers = {.size = size};
    uint8_t **pointers[] = {&buffers.plaintext, &buffers.sealed, &buffers.opened};
    size_t capacity = count_records(&buffers) * RECORD_BYTES;
    for (size_t i = 0; i < COUNT_OF(pointers); i++)
        *pointers[i] = memset(exit_if_null(malloc(capacity)), 0xff, capacity); /* so that no page fault is timed */
    prng_fill(&(struct prng){size}, buffers.plaintext, size);
    return buffers;
}

void cipher_buffers_free(struct cipher_buffers *buffers) {
    free(buffers->plaintext);
    free(buffers->sealed);
    free(buffers->opened);
}

bool tested_cipher_init(struct tested_cipher *tested, size_t index, struct error *error) {
    uint8_t secret[MODE_MAX_KEY_BYTES];
    prng_fill(&(struct prng){index}, secret, sizeof secret);
    memset(tested, 0, sizeof *tested);
    if (index < MODE_COUNT) {
        tested->family = modes[index].has_tag ? FAMILY_AEAD_MODE : FAMILY_UNAUTHENTICATED_MODE;
        snprintf(tested->name, sizeof tested->name, "%s", modes[index].name);
        return mode_set_key(&tested->mode, (enum mode_id)index, secret, error);
    }
    index -= MODE_COUNT;
    if (index < TESTED_SUITE_COUNT) {
        tested->family = FAMILY_SUITE;
        tested->suite = suite_find_by_id(SUITE_SCHEME1 + (unsigned)index);
        snprintf(tested->name, sizeof tested->name, "%s", tested->suite->name);
        suite_store_key(tested->suite, secret, tested->stored_key);
        suite_store_shared_key(secret + SUITE_MAX_KEY_BYTES, tested->key_group);
        tested->kernel = kernel_find_by_name("auto", error);
        return tested->kernel != NULL;
    }
    const struct base_cipher *cipher = base_ciphers[index - TESTED_SUITE_COUNT];
    tested->family = FAMILY_ELASTIC;
    snprintf(tested->name, sizeof tested->name, "elastic-%s", cipher->name);
    elastic_keyring_init(&tested->keyring, cipher, secret);
    return true;
}

void tested_cipher_clear(struct tested_cipher *tested) {
    mode_clear(&tested->mode);
}

static struct suite_job prepare_record(const struct tested_cipher *tested, size_t record, bool sealing) {
    const struct cipher_buffers *buffers = tested->buffers;
    size_t length = get_record_length(buffers, record), offset = record * RECORD_BYTES;
    struct suite_job job = {tested->stored_key, tested->key_group, buffers->sealed + offset,
                            .plaintext = buffers->plaintext + record * RECORD_PLAINTEXT_BYTES};
    if (sealing) {
        store_be16(job.record + HEADER_LENGTH_OFFSET, (uint16_t)length);
        store_be64(job.record + HEADER_SEQUENCE_OFFSET, record);
    } else {
        job.record = memcpy(buffers->opened + offset, job.record, suite_get_record_bytes(tested->suite, length));
    }
    return job;
}

static void run_suite(struct tested_cipher *tested, bool sealing) {
    size_t record_count = count_records(tested->buffers);
    for (size_t first = 0; first < record_count; first += BATCH_RECORDS) {
        struct suite_job jobs[BATCH_RECORDS];
        size_t count = MIN(record_count - first, (size_t)BATCH_RECORDS);
        for (size_t i = 0; i < count; i++)
            jobs[i] = prepare_record(tested, first + i, sealing);
        (sealing ? suite_seal : suite_open)(tested->kernel, tested->suite, jobs, count);
        for (size_t i = 0; i < count && !sealing; i++)
            tested->failed |= !jobs[i].valid;
    }
}

static void run_cipher(struct tested_cipher *tested, bool sealing) {
    const struct cipher_buffers *buffers = tested->buffers;
    const uint8_t *in = sealing ? buffers->plaintext : buffers->sealed;
    uint8_t *out = sealing ? buffers->sealed : buffers->opened;
    if (tested->family == FAMILY_SUITE) {
        run_suite(tested, sealing);
    } else if (tested->family == FAMILY_ELASTIC) {
        struct error error;
        tested->failed |= !elastic_run_ecb(&tested->keyring, sealing ? ELASTIC_ENCRYPT : ELASTIC_DECRYPT,
                                           memcpy(out, in, buffers->size), buffers->size, &error);
    } else {
        size_t length =
            modes[tested->mode.id].needs_padding ? roundup(buffers->size, (size_t)MODE_BLOCK_BYTES) : buffers->size;
        tested->failed |= (sealing ? mode_seal(&tested->mode, &tested->envelope, in, out, length)
                                   : mode_open(&tested->mode, &tested->envelope, in, out, length)) != 0;
    }
}

void tested_cipher_seal(void *context) {
    run_cipher(context, true);
}

void tested_cipher_open(void *context) {
    run_cipher(context, false);
}

bool tested_cipher_check_round_trip(const struct tested_cipher *tested) {
    const struct cipher_buffers *buffers = tested->buffers;
    bool ok = !tested->failed;
    for (size_t record = 0; record < count_records(buffers); record++) {
        size_t offset = record * RECORD_PLAINTEXT_BYTES, length = get_record_length(buffers, record);
        uint8_t *opened =
            buffers->opened + (tested->family == FAMILY_SUITE ? record * RECORD_BYTES + SUITE_HEADER_BYTES : offset);
        ok &= memcmp(opened, buffers->plaintext + offset, length) == 0;
        memset(opened, 0, length);
    }
    return ok;
}

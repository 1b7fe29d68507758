#include "fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>

struct test_keys fuzz_test_keys;
struct profile fuzz_alice, fuzz_bob;

static const char *seed_directory;
static FILE *seed_file;

uint8_t input_read_byte(struct input *input) {
    if (input->length == 0)
        return 0;
    input->length--;
    return *input->bytes++;
}

struct input input_read_chunk(struct input *input) {
    size_t requested_length = (size_t)input_read_byte(input) << 8;
    requested_length |= input_read_byte(input);
    struct input chunk = {input->bytes, MIN(requested_length, input->length)};
    input->bytes += chunk.length;
    input->length -= chunk.length;
    return chunk;
}

void seed_append_bytes(const void *bytes, size_t length) {
    static unsigned count;
    if (seed_file == NULL) {
        char path[4096];
        snprintf(path, sizeof path, "%s/seed-%u", seed_directory, ++count);
        seed_file = fopen(path, "wb");
    }
    CHECK(seed_file != NULL && fwrite(bytes, 1, length, seed_file) == length);
}

void seed_append_chunk(const void *bytes, size_t length) {
    SEED((uint8_t)(length >> 8), (uint8_t)length);
    seed_append_bytes(bytes, length);
}

void seed_finish(void) {
    CHECK(fclose(seed_file) == 0);
    seed_file = NULL;
}

void fuzz_fail(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
    abort();
}

void fuzz_read_bytes(const void *bytes, size_t length) {
    for (size_t i = 0; i < length; i++)
        (void)((const volatile uint8_t *)bytes)[i];
}

void fuzz_check_text(const char *text) {
    for (; *text != '\0'; text++)
        CHECK((unsigned char)*text >= ' ' && *text != 0x7f);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    test_keys_seed(0);
    test_keys_init(&fuzz_test_keys);
    test_keys_enroll(&fuzz_test_keys, "alice", &fuzz_alice);
    test_keys_enroll(&fuzz_test_keys, "bob", &fuzz_bob);
    if ((seed_directory = getenv("THRONG_FUZZ_SEEDS")) != NULL)
        fuzz_write_seeds();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    test_keys_seed(1);
    fuzz_run_input((struct input){bytes, length});
    return 0;
}

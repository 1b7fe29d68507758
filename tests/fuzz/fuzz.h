/* Support code for the fuzz targets. Each target defines fuzz_run_input and fuzz_write_seeds. */
#ifndef THRONG_FUZZ_FUZZ_H
#define THRONG_FUZZ_FUZZ_H

#include "common/bytes.h"
#include "proto/tests/test_keys.h"

/* A cursor over the fuzzer's input. Reads past the end return zeros and empty chunks. */
struct input {
    const uint8_t *bytes;
    size_t length;
};

/* Consumes one byte, or returns 0 at the end. */
uint8_t input_read_byte(struct input *input);

/* Consumes a big-endian 16-bit length and up to that many bytes, and returns those bytes. */
struct input input_read_chunk(struct input *input);

/* Runs the target on one `input`. */
void fuzz_run_input(struct input input);

/* Writes the target's seed corpus. Called at startup if THRONG_FUZZ_SEEDS names a directory. */
void fuzz_write_seeds(void);

/* Appends literal bytes to the current seed. */
#define SEED(...) seed_append_bytes((const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))
/* Appends `bytes` to the current seed, creating a new seed file if none is open. */
void seed_append_bytes(const void *bytes, size_t length);

/* Appends `bytes` to the current seed in the format of input_read_chunk. */
void seed_append_chunk(const void *bytes, size_t length);

/* Closes the current seed file. */
void seed_finish(void);

/* Deterministic keys and profiles, identical in every run. */
extern struct test_keys fuzz_test_keys;
extern struct profile fuzz_alice, fuzz_bob;

#define CHECK(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
/* Prints the failed `condition` and aborts. */
_Noreturn void fuzz_fail(const char *condition, const char *file, int line);

/* Reads every byte, so that the sanitizer detects an invalid pointer or length. */
void fuzz_read_bytes(const void *bytes, size_t length);

/* Aborts if `text` contains an ASCII control character, which is unsafe to print on a terminal. */
void fuzz_check_text(const char *text);

#endif

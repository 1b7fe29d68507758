/* Deterministic keys and profiles for tests, from a seeded replacement for libsodium's RNG. Not thread-safe. */
#ifndef THRONG_PROTO_TESTS_TEST_KEYS_H
#define THRONG_PROTO_TESTS_TEST_KEYS_H

#include "proto/identity/profile.h"

/* Replaces libsodium's RNG with a PRNG seeded with `seed`, and calls sodium_init. */
void test_keys_seed(uint64_t seed);

struct test_keys {
    struct keypair authority, relay_key;
    struct authorities authorities;
};

/* Generates an authority key and a relay key, and trusts that authority. */
void test_keys_init(struct test_keys *test_keys);

/* Creates a signed, non-expiring `profile` for `name` in the default group. */
void test_keys_enroll(const struct test_keys *test_keys, const char *name, struct profile *profile);

/* Re-signs `profile` after a change to `profile->credential`. */
void test_keys_sign(const struct test_keys *test_keys, struct profile *profile);

#endif

#include "proto/tests/test_keys.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/prng.h"

static struct prng generator;

static const char *get_generator_name(void) {
    return "seeded";
}

static uint32_t generate_word(void) {
    return (uint32_t)prng_next(&generator);
}

static void generate_bytes(void *const bytes, const size_t length) {
    prng_fill(&generator, bytes, length);
}

void test_keys_seed(uint64_t seed) {
    static randombytes_implementation seeded = {
        .implementation_name = get_generator_name, .random = generate_word, .buf = generate_bytes};
    if (randombytes_set_implementation(&seeded) != 0 || sodium_init() < 0)
        abort();
    generator.state = seed;
}

void test_keys_init(struct test_keys *test_keys) {
    keypair_generate(KEY_AUTHORITY, &test_keys->authority);
    keypair_generate(KEY_RELAY, &test_keys->relay_key);
    test_keys->authorities.count = 1;
    memcpy(test_keys->authorities.keys[0], test_keys->authority.public, KEY_BYTES);
}

void test_keys_sign(const struct test_keys *test_keys, struct profile *profile) {
    credential_sign(&profile->credential, &test_keys->authority, &profile->signed_credential);
}

void test_keys_enroll(const struct test_keys *test_keys, const char *name, struct profile *profile) {
    *profile = (struct profile){.relay_count = 1,
                                .relays = {"127.0.0.1:1"},
                                .authorities = test_keys->authorities,
                                .credential = {.group = NAME_DEFAULT_GROUP,
                                               .issued_us = 1,
                                               .expires_s = UINT32_MAX,
                                               .sessions = 300,
                                               .store = WIRE__STORE_ACCESS__STORE_WRITE},
                                .has_key = true};
    snprintf(profile->credential.name, NAME_BYTES, "%s", name);
    keypair_generate(KEY_CLIENT, &profile->key);
    memcpy(profile->relay_key, test_keys->relay_key.public, KEY_BYTES);
    memcpy(profile->credential.public_key, profile->key.public, KEY_BYTES);
    test_keys_sign(test_keys, profile);
}

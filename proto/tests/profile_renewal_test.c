#include <sodium.h>

#include "common/bytes.h"
#include "common/prng.h"
#include "common/testing.h"
#include "proto/identity/profile_renewal.h"
#include "proto/tests/test_keys.h"
#include "proto/wire/arena.h"

enum { MAX_FRAGMENTS = 16, RENEWED_US = 1000000 };

struct fragment_list {
    size_t count, lengths[MAX_FRAGMENTS];
    uint8_t bytes[MAX_FRAGMENTS][PROFILE_PART_MAX_BYTES];
};

static struct test_keys keys;
static struct profile alice;

static int set_up(void **state) {
    (void)state;
    test_keys_seed(1);
    test_keys_init(&keys);
    test_keys_enroll(&keys, "alice", &alice);
    return 0;
}

static struct profile_renewal make_renewal(struct profile profile, uint64_t renewed_us) {
    profile.credential.renewed_us = renewed_us;
    test_keys_sign(&keys, &profile);
    struct profile_renewal renewal = {.renewed_us = renewed_us, .credential = profile.signed_credential};
    memcpy(renewal.relay_key, keys.relay_key.public, KEY_BYTES);
    return renewal;
}

static bool store_fragment(void *opaque, Wire__ProfilePart *fragment) {
    struct fragment_list *fragments = opaque;
    Wire__Control control = WIRE__CONTROL__INIT;
    control.body_case = WIRE__CONTROL__BODY_PROFILE;
    control.profile = fragment;
    assert_in_range(fragments->count, 0, MAX_FRAGMENTS - 1);
    assert_in_range(wire__control__get_packed_size(&control), 1, PROFILE_PART_MAX_BYTES);
    fragments->lengths[fragments->count] = wire__control__pack(&control, fragments->bytes[fragments->count]);
    fragments->count++;
    return true;
}

static bool deliver_fragment(struct profile_renewal *renewal, const struct fragment_list *fragments, size_t index) {
    struct arena arena;
    const Wire__Control *control =
        arena_unpack(&arena, &wire__control__descriptor, fragments->bytes[index], fragments->lengths[index]);
    return profile_renewal_add_fragment(renewal, control->profile);
}

static void test_renewal_reassembles_despite_lost_and_duplicate_fragments(void **state) {
    (void)state;
    struct prng prng = {7};
    for (unsigned trial = 0; trial < 2000; trial++) {
        struct profile_renewal sent = {.renewed_us = prng_next(&prng),
                                       .credential.length = 1 + prng_next_below(&prng, CREDENTIAL_MAX_BYTES),
                                       .relay_count = prng_next_below(&prng, PROFILE_MAX_RELAYS + 1)},
                               received = {0};
        sent.authorities.length = prng_next_below(&prng, sizeof sent.authorities.bytes + 1);
        randombytes_buf(sent.relay_key, KEY_BYTES);
        randombytes_buf(sent.credential.bytes, sent.credential.length);
        randombytes_buf(sent.authorities.bytes, sent.authorities.length);
        for (size_t i = 0; i < sent.relay_count; i++)
            memset(sent.relays[i], 'a' + (int)i, 1 + prng_next_below(&prng, PROFILE_RELAY_BYTES - 1));
        struct fragment_list fragments = {0};
        profile_renewal_split(&sent, store_fragment, &fragments);
        for (size_t next = 0; !deliver_fragment(&received, &fragments, next % fragments.count);)
            next += prng_next_below(&prng, 4) != 0 ? 1 : prng_next_below(&prng, 3);
        assert_memory_equal(&received.credential, &sent.credential, sizeof sent.credential);
        assert_memory_equal(&received.authorities, &sent.authorities, sizeof sent.authorities);
        assert_memory_equal(received.relays, sent.relays, sizeof sent.relays);
        assert_memory_equal(received.relay_key, sent.relay_key, KEY_BYTES);
    }
}

static void test_excess_fragments_do_not_overflow_buffers(void **state) {
    (void)state;
    static const uint8_t bytes[400];
    struct profile_renewal received = {0};
    Wire__ProfilePart fragment = WIRE__PROFILE_PART__INIT;
    fragment.relay_key = make_bytes_field(bytes, KEY_BYTES);
    fragment.credential = fragment.authorities = make_bytes_field(bytes, sizeof bytes);
    for (; fragment.index < 100; fragment.index++) {
        fragment.last = fragment.index == 99;
        assert_false(profile_renewal_add_fragment(&received, &fragment));
    }
}

static void test_apply_requires_newer_credential_of_same_client(void **state) {
    (void)state;
    struct profile next, renewed, other_key = alice, other_name = alice;
    struct profile_renewal renewal = make_renewal(alice, RENEWED_US);
    assert_true(profile_renewal_apply(&renewal, &alice, &renewed));
    assert_int_equal(renewed.relay_count, alice.relay_count);
    assert_false(profile_renewal_apply(&renewal, &renewed, &next));
    other_key.credential.public_key[0] ^= 1;
    other_name.credential.name[0] = 'e';
    struct profile_renewal invalid[] = {make_renewal(other_key, RENEWED_US), make_renewal(other_name, RENEWED_US),
                                        renewal, renewal};
    memset(invalid[2].relay_key, 0, KEY_BYTES);
    strcpy(invalid[3].relays[invalid[3].relay_count++], "host:1\n[key]");
    for (size_t i = 0; i < COUNT_OF(invalid); i++)
        assert_false(profile_renewal_apply(&invalid[i], &alice, &next));
}

static size_t count_authorities_after_renewal(const struct keypair *signer, const struct keypair *new_authority,
                                              uint64_t signed_us) {
    struct authorities list = keys.authorities;
    struct profile_renewal renewal = make_renewal(alice, RENEWED_US);
    struct profile next;
    memcpy(list.keys[list.count++], new_authority->public, KEY_BYTES);
    signed_authorities_init(&renewal.authorities, &list, signed_us);
    assert_true(signed_authorities_sign(&renewal.authorities, signer));
    assert_true(profile_renewal_apply(&renewal, &alice, &next));
    return next.authorities.count;
}

static void test_apply_ignores_untrusted_or_stale_authority_list(void **state) {
    (void)state;
    struct keypair new_authority;
    keypair_generate(KEY_AUTHORITY, &new_authority);
    assert_int_equal(count_authorities_after_renewal(&keys.authority, &new_authority, RENEWED_US), 2);
    assert_int_equal(count_authorities_after_renewal(&keys.authority, &new_authority, RENEWED_US - 1), 1);
    assert_int_equal(count_authorities_after_renewal(&new_authority, &new_authority, RENEWED_US), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_renewal_reassembles_despite_lost_and_duplicate_fragments),
        cmocka_unit_test(test_excess_fragments_do_not_overflow_buffers),
        cmocka_unit_test(test_apply_requires_newer_credential_of_same_client),
        cmocka_unit_test(test_apply_ignores_untrusted_or_stale_authority_list),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}

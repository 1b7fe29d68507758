#include "common/testing.h"
#include "proto/tests/test_keys.h"

static struct test_keys test_keys;
static struct profile alice, bob;
static struct credential decoded;
static struct refusal refusal;

static bool verify_credential(const struct signed_credential *packed, const struct profile *key_owner) {
    return credential_verify(packed->bytes, packed->length, &test_keys.authorities, key_owner->key.public, &decoded,
                             &refusal);
}

static void test_credential_fields_survive_sign_and_verify(void **state) {
    (void)state;
    struct profile sensor = alice;
    sensor.credential.store = WIRE__STORE_ACCESS__STORE_READ;
    sensor.credential.send_to_count = 2;
    sensor.credential.send_to[1] = name_hash("default", "hub");
    test_keys_sign(&test_keys, &sensor);
    assert_true(verify_credential(&sensor.signed_credential, &alice));
    assert_string_equal(decoded.name, "alice");
    assert_string_equal(decoded.group, "default");
    assert_true(decoded.issued_us == 1 && decoded.expires_s == UINT32_MAX &&
                decoded.sessions == alice.credential.sessions);
    assert_true(decoded.store == WIRE__STORE_ACCESS__STORE_READ && decoded.send_to_count == 2);
    assert_int_equal(decoded.send_to[1], sensor.credential.send_to[1]);
    assert_memory_equal(decoded.authority, test_keys.authority.public, KEY_BYTES);
}

static void test_verify_rejects_bit_flips_and_truncation(void **state) {
    (void)state;
    for (size_t bit = 0; bit < 8 * alice.signed_credential.length; bit++) {
        struct signed_credential changed = alice.signed_credential;
        changed.bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
        assert_false(verify_credential(&changed, &alice));
    }
    for (struct signed_credential truncated = alice.signed_credential; truncated.length-- > 0;)
        assert_false(verify_credential(&truncated, &alice));
}

static void test_verify_rejects_wrong_static_key(void **state) {
    (void)state;
    assert_false(verify_credential(&alice.signed_credential, &bob));
    assert_int_equal(refusal.reason, WIRE__REASON__BAD_CREDENTIAL);
    assert_contains(refusal.text, "another key");
}

static void test_verify_requires_trusted_authority(void **state) {
    (void)state;
    struct test_keys other;
    struct profile untrusted;
    test_keys_init(&other);
    test_keys_enroll(&other, "alice", &untrusted);
    assert_false(verify_credential(&untrusted.signed_credential, &untrusted));
    assert_int_equal(refusal.reason, WIRE__REASON__UNKNOWN_AUTHORITY);
    memcpy(test_keys.authorities.keys[test_keys.authorities.count++], other.authority.public, KEY_BYTES);
    assert_true(verify_credential(&untrusted.signed_credential, &untrusted));
    test_keys.authorities.count--;
}

static void test_verify_rejects_signed_invalid_name(void **state) {
    (void)state;
    static const char *const names[] = {"", "Alice", "a b", "a\n", "-a", "a:1"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        struct profile invalid;
        test_keys_enroll(&test_keys, names[i], &invalid);
        assert_false(verify_credential(&invalid.signed_credential, &invalid));
    }
}

static void test_validity_includes_issue_time_and_excludes_expiry(void **state) {
    (void)state;
    assert_false(credential_check_time(5000000, 60, 4999999, &refusal));
    assert_true(refusal.reason == WIRE__REASON__NOT_YET_VALID && !refusal.final);
    assert_contains(refusal.text, "issued at 1970-01-01T00:00:05Z and the relay's clock says 1970-01-01T00:00:04Z");
    assert_true(credential_check_time(5000000, 60, 5000000, &refusal));
    assert_true(credential_check_time(5000000, 60, 59999999, &refusal));
    assert_false(credential_check_time(5000000, 60, 60000000, &refusal));
    assert_true(refusal.reason == WIRE__REASON__EXPIRED && refusal.final);
}

int main(void) {
    test_keys_seed(1);
    test_keys_init(&test_keys);
    test_keys_enroll(&test_keys, "alice", &alice);
    test_keys_enroll(&test_keys, "bob", &bob);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_credential_fields_survive_sign_and_verify),
        cmocka_unit_test(test_verify_rejects_bit_flips_and_truncation),
        cmocka_unit_test(test_verify_rejects_wrong_static_key),
        cmocka_unit_test(test_verify_requires_trusted_authority),
        cmocka_unit_test(test_verify_rejects_signed_invalid_name),
        cmocka_unit_test(test_validity_includes_issue_time_and_excludes_expiry),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

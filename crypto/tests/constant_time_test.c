/* Runs under Valgrind with keys and plaintext marked as undefined, so that Memcheck reports any branch or address that
 * depends on them. Valgrind hides VAES and AVX-512, so those kernels are skipped; they share their source with aesni.
 */
#include <valgrind/memcheck.h>

#include "crypto/tests/fixture.h"

/* Linker wrapper of tag_declassify_results. No other secret-derived value is marked as defined. */
void __wrap_tag_declassify_results(bool *results, size_t count) {
    VALGRIND_MAKE_MEM_DEFINED(results, count);
}

static bool is_secret(const uint8_t *byte) {
    uint8_t undefined_bits = 0;
    return VALGRIND_GET_VBITS(byte, &undefined_bits, 1) == 1 && undefined_bits != 0;
}

static void mark_secrets_undefined(struct fixture *fixture) {
    uint8_t key[SUITE_MAX_KEY_BYTES] = {0};
    VALGRIND_MAKE_MEM_UNDEFINED(key, sizeof key);
    for (size_t i = 0; i < FIXTURE_SHARED_KEYS; i++)
        suite_store_shared_key(key, fixture->shared_keys[i]);
    for (size_t i = 0; i < fixture->count; i++) {
        suite_store_key(fixture->suite, key, (uint8_t *)fixture->jobs[i].key);
        VALGRIND_MAKE_MEM_UNDEFINED(fixture->jobs[i].plaintext, job_get_plaintext_bytes(&fixture->jobs[i]));
    }
}

static void check_constant_time(const struct kernel *kernel, const struct suite *suite, const size_t *lengths,
                                size_t count) {
    struct fixture fixture = fixture_create(suite, lengths, count, 1);
    mark_secrets_undefined(&fixture);
    suite_seal(kernel, suite, fixture.jobs, count);
    uint8_t *first_tag_end = fixture.jobs[0].record + fixture_get_record_bytes(&fixture, 0) - 1;
    assert_true(is_secret(first_tag_end)); /* otherwise Memcheck lost the taint and would report nothing */
    *first_tag_end ^= count > 1;
    suite_open(kernel, suite, fixture.jobs, count);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(fixture.jobs[i].valid, i > 0 || count == 1);
    fixture_free(&fixture);
}

/* ChaCha20-Poly1305 is tested only on the multi-buffer path: its single-record path is libsodium's, which branches on a
 * tag comparison that the test cannot declassify. */
static void test_no_branch_or_address_depends_on_key_or_plaintext(void **state) {
    (void)state;
    assert_true(RUNNING_ON_VALGRIND);
    static const size_t batch_lengths[] = {56, 56, 49, 64, 61, 50, 55, 0, 3, 16, 17, 33, 40, 48, 47, 2};
    static const size_t single_length[] = {601};
    FOR_EACH_KERNEL(kernel) {
        for (unsigned id = SUITE_SCHEME1; id < SUITE_ID_END; id++) {
            const struct suite *suite = suite_get_relay_variant(suite_find_by_id(id));
            bool check_single_path = id != SUITE_CHACHA20POLY1305 && id != SUITE_NONE;
            if (check_single_path || kernel->groups[id] != NULL)
                check_constant_time(kernel, suite, batch_lengths, COUNT_OF(batch_lengths));
            if (check_single_path)
                check_constant_time(kernel, suite, single_length, COUNT_OF(single_length));
            if (VALGRIND_COUNT_ERRORS > 0)
                fail_msg("%s on %s is not constant time: see above", suite_find_by_id(id)->name, kernel->name);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_no_branch_or_address_depends_on_key_or_plaintext)};
    return cmocka_run_group_tests(tests, fixture_set_up, NULL);
}

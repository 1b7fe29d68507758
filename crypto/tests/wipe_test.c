/* Makes the same call twice on a private stack, with different keys and plaintexts. Any stack byte that differs
 * afterwards was derived from a secret. */
#include <ucontext.h>

#include "crypto/tests/fixture.h"

enum { STACK_BYTES = 64 * 1024 };
enum action { STORE, SEAL, OPEN, ACTION_COUNT };

static uint8_t stack[STACK_BYTES];
static ucontext_t caller_context, initial_context;

static struct {
    const struct kernel *kernel;
    struct fixture *fixture;
    enum action action;
} call;

static void run_action(void) {
    const struct fixture *fixture = call.fixture;
    if (call.action == STORE && fixture->suite->has_derived_keys)
        suite_derive_key(fixture->shared_keys[0], fixture->jobs[0].key, fixture->plaintexts[0]);
    else if (call.action == STORE)
        suite_store_key(fixture->suite, fixture->plaintexts[0], (uint8_t *)fixture->jobs[0].key);
    else
        (call.action == SEAL ? suite_seal : suite_open)(call.kernel, fixture->suite, fixture->jobs, fixture->count);
}

static void run_on_private_stack(void) {
    memset(stack, 0xa5, sizeof stack);
    ucontext_t callee_context = initial_context;
    callee_context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    callee_context.uc_link = &caller_context;
    makecontext(&callee_context, run_action, 0);
    assert_int_equal(swapcontext(&caller_context, &callee_context), 0);
}

/* Replaces the keys and plaintexts of `fixture` in place, so that no address changes, and seals its records again. */
static void change_secrets(struct fixture *fixture, struct prng *prng) {
    for (size_t i = 0; i < FIXTURE_SHARED_KEYS; i++)
        prng_fill(prng, fixture->shared_keys[i], SUITE_SHARED_STORED_BYTES);
    for (size_t i = 0; i < fixture->count; i++) {
        struct suite_job *job = &fixture->jobs[i];
        prng_fill(prng, (uint8_t *)job->key, fixture->suite->stored_bytes);
        prng_fill(prng, fixture->plaintexts[i], job_get_plaintext_bytes(job));
        job->plaintext = fixture->plaintexts[i];
    }
    suite_seal(kernel_get_usable(0), fixture->suite, fixture->jobs, fixture->count);
}

static void check_stack_is_wiped(const struct suite *suite, const size_t *lengths, size_t count) {
    static uint8_t previous_stack[STACK_BYTES];
    struct prng prng = {1};
    struct fixture fixture = fixture_create(suite, lengths, count, 1);
    call.fixture = &fixture;
    for (call.action = STORE; call.action < ACTION_COUNT; call.action++) {
        for (int run = 0; run < 2; run++) {
            memcpy(previous_stack, stack, sizeof stack);
            change_secrets(&fixture, &prng);
            run_on_private_stack();
        }
        for (size_t offset = 0; offset < STACK_BYTES; offset++)
            if (previous_stack[offset] != stack[offset])
                fail_msg("%s on %s, action %d, %zu jobs: secret data remains at stack depth %zu", suite->name,
                         call.kernel->name, call.action, count, STACK_BYTES - offset);
    }
    call.fixture = NULL;
    fixture_free(&fixture);
}

static void test_no_call_leaves_secrets_on_stack(void **state) {
    (void)state;
    assert_int_equal(getcontext(&initial_context), 0);
    static const size_t batch_lengths[] = {56, 56, 49, 64, 61, 50, 55, 52, 53, 54, 57, 33, 40, 48, 47, 2};
    static const size_t single_length[] = {601};
    FOR_EACH_KERNEL(kernel) {
        call.kernel = kernel;
        for (unsigned id = SUITE_SCHEME1; id < SUITE_ID_END; id++) {
            if (id == SUITE_NONE)
                continue;
            check_stack_is_wiped(suite_get_relay_variant(suite_find_by_id(id)), batch_lengths, COUNT_OF(batch_lengths));
            check_stack_is_wiped(suite_get_relay_variant(suite_find_by_id(id)), single_length, COUNT_OF(single_length));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_no_call_leaves_secrets_on_stack)};
    return cmocka_run_group_tests(tests, fixture_set_up, NULL);
}

/* Tests the store's copy of the revocation list. */
#include <sodium.h>
#include <stdio.h>

#include "server/store/credentials/revocation_list.h"
#include "server/store/tests/mail_fixture.h"

enum { ENTRY_COUNT = 1100 }; /* more than one REVOCATIONS_CLEAR removes */

/* Sends `operation` with `entry_count` generated entries, and returns the digest in the response. */
static uint64_t send_operation(enum revocation_operation operation, unsigned entry_count) {
    uint8_t body[REVOCATION_MESSAGE_MAX_BYTES] = {(uint8_t)operation};
    size_t length = REVOCATION_REQUEST_HEADER_BYTES;
    for (unsigned i = 0; i < entry_count; i++) {
        struct revocation revocation = {.group = "plant", .until_us = 1 + i};
        snprintf(revocation.name, sizeof revocation.name, "meter%u", i);
        length += revocation_entry_encode(&revocation, body + length);
    }
    enqueue_request((struct store_request){.kind = STORE_REVOCATIONS}, body, length);
    assert_int_equal(wait_for_responses(), STORE_OK);
    return load_be64(fixture.last_body);
}

static void test_digest_matches_remaining_rows_after_interrupted_clear(void **) {
    uint64_t full_digest = send_operation(REVOCATIONS_ADD, ENTRY_COUNT);
    send_operation(REVOCATIONS_CLEAR, 0);
    reopen_store();
    assert_int_not_equal(send_operation(REVOCATIONS_ADD, 0), full_digest);
    assert_int_equal(send_operation(REVOCATIONS_ADD, ENTRY_COUNT), full_digest);
}

int main() {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_digest_matches_remaining_rows_after_interrupted_clear, set_up, tear_down),
    };
    return sodium_init() < 0 ? 1 : cmocka_run_group_tests(tests, nullptr, nullptr);
}

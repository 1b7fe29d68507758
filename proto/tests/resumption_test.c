#include <sodium.h>

#include "common/testing.h"
#include "proto/handshake/resumption.h"
#include "proto/tests/test_keys.h"

static const struct hello sent_hello = {.suite = SUITE_CHACHA20POLY1305, .port = 22, .features = FEATURE_TICKETS};

static struct ticket make_ticket(size_t length) {
    struct ticket ticket = {.length = length};
    randombytes_buf(ticket.secret, sizeof ticket.secret);
    randombytes_buf(ticket.bytes, length);
    return ticket;
}

static struct welcome make_grant(enum suite_id suite) {
    struct welcome welcome = {.granted = true,
                              .suite = suite_find_by_id(suite),
                              .limits = {604800000, 600000, 1 << 30, MESSAGE_MAX_PAYLOAD, 65000, 1 << 30, 0x7f},
                              .grant.session = 9};
    randombytes_buf(welcome.grant.key, sizeof welcome.grant.key);
    return welcome;
}

static void test_resumption_hello_requires_intact_frame_and_ticket_secret(void **state) {
    (void)state;
    struct ticket ticket = make_ticket(130), other = make_ticket(130);
    uint8_t request[FRAME_MAX_UNSEALED_BYTES];
    struct hello received_hello;
    size_t size = resumption_write_hello(&ticket, &sent_hello, 5, request);
    assert_int_equal(resumption_get_ticket_length(request), 130);
    assert_true(resumption_read_hello(ticket.secret, request, &received_hello));
    assert_int_equal(received_hello.port, 22);
    assert_false(resumption_read_hello(other.secret, request, &received_hello));
    for (size_t offset = RESUMPTION_RANDOM_OFFSET; offset < size; offset++) {
        request[offset] ^= 1;
        assert_false(resumption_read_hello(ticket.secret, request, &received_hello));
        request[offset] ^= 1;
    }
    for (size_t length = 0; length < size - FRAME_HEADER_BYTES; length++) {
        store_be16(request + 2, (uint16_t)length);
        assert_false(resumption_read_hello(ticket.secret, request, &received_hello));
    }
}

static void test_resumption_welcome_is_bound_to_its_request(void **state) {
    (void)state;
    struct ticket ticket = make_ticket(TICKET_MAX_BYTES);
    uint8_t first[FRAME_MAX_UNSEALED_BYTES], second[FRAME_MAX_UNSEALED_BYTES], response[WELCOME_MAX_BYTES];
    resumption_write_hello(&ticket, &sent_hello, 5, first);
    resumption_write_hello(&ticket, &sent_hello, 5, second);
    struct welcome sent = make_grant(SUITE_CHACHA20POLY1305), received;
    sent.ticket = ticket;
    size_t size = resumption_write_welcome(ticket.secret, first, false, &sent, response);
    assert_false(resumption_read_welcome(ticket.secret, second, &sent_hello, response, size, &received));
    for (size_t offset = FRAME_HEADER_BYTES; offset < size; offset++) {
        response[offset] ^= 1;
        assert_false(resumption_read_welcome(ticket.secret, first, &sent_hello, response, size, &received));
        response[offset] ^= 1;
    }
    first[HELLO_COOKIE_OFFSET] ^= 1;
    assert_true(resumption_read_welcome(ticket.secret, first, &sent_hello, response, size, &received));
    assert_true(received.granted);
    assert_memory_equal(received.grant.key, sent.grant.key, KEY_BYTES);
    assert_int_equal(received.ticket.length, 0);
}

static void test_two_responses_to_one_request_share_no_keystream(void **state) {
    (void)state;
    struct ticket ticket = make_ticket(130);
    uint8_t request[FRAME_MAX_UNSEALED_BYTES], responses[2][WELCOME_MAX_BYTES];
    resumption_write_hello(&ticket, &sent_hello, 5, request);
    struct welcome sent = make_grant(SUITE_CHACHA20POLY1305);
    for (size_t i = 0; i < 2; i++)
        resumption_write_welcome(ticket.secret, request, false, &sent, responses[i]);
    assert_memory_not_equal(responses[0] + 32, responses[1] + 32, 16);
}

/* A ticket is at least 48 bytes shorter than its credential. One case uses an oversized ticket, which must be
 * omitted. */
static void test_full_handshake_fits_ticket_of_any_credential(void **state) {
    (void)state;
    struct test_keys test_keys;
    struct profile profile;
    test_keys_init(&test_keys);
    test_keys_enroll(&test_keys, "alice", &profile);
    memset(profile.credential.name, 'n', NAME_MAX_LENGTH);
    memset(profile.credential.group, 'g', NAME_MAX_LENGTH);
    for (uint32_t send_to_count = 0; send_to_count <= CREDENTIAL_MAX_SEND_TO; send_to_count += 8) {
        profile.credential.send_to_count = send_to_count;
        test_keys_sign(&test_keys, &profile);
        struct hello hello = {.credential = profile.signed_credential, .features = FEATURE_TICKETS}, received_hello;
        struct noise client, relay;
        uint8_t request[FRAME_MAX_UNSEALED_BYTES], response[FRAME_MAX_UNSEALED_BYTES];
        size_t size = handshake_write_hello(&client, &profile.key, profile.relay_key, &hello, false, 5, request);
        assert_true(handshake_read_hello(&relay, &test_keys.relay_key, 1, request, size, &received_hello));
        struct welcome sent = make_grant(SUITE_SCHEME_S), received;
        sent.ticket = make_ticket(send_to_count == 8 ? TICKET_MAX_BYTES : hello.credential.length - 48);
        size_t response_size = handshake_write_welcome(&relay, request, false, &sent, response);
        assert_in_range(response_size, 1, size);
        assert_true(handshake_read_welcome(&client, &hello, response, response_size, &received) && received.granted);
        assert_int_equal(received.ticket.length, send_to_count == 8 ? 0 : sent.ticket.length);
        if (send_to_count != 8)
            assert_memory_equal(&received.ticket, &sent.ticket, sizeof received.ticket);
    }
}

int main(void) {
    test_keys_seed(1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_resumption_hello_requires_intact_frame_and_ticket_secret),
        cmocka_unit_test(test_resumption_welcome_is_bound_to_its_request),
        cmocka_unit_test(test_two_responses_to_one_request_share_no_keystream),
        cmocka_unit_test(test_full_handshake_fits_ticket_of_any_credential),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

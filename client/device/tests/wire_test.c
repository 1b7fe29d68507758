#include <assert.h>

#include "client/device/wire.h"
#include "common/testing.h"
#include "proto/handshake/resumption.h"
#include "proto/identity/binary_profile.h"
#include "proto/wire/flow.h"
#include "proto/wire/publish.h"

#define ASSERT_SAME(device_value, relay_value) assert_int_equal(device_value, relay_value)
#define ASSERT_FIELD_NUMBER(device_value, message, name)                                                               \
    ASSERT_SAME(device_value, protobuf_c_message_descriptor_get_field_by_name(&wire__##message##__descriptor, name)->id)

static void wire_constants_match_relay_definitions(void **state) {
    (void)state;
    ASSERT_SAME(W_VERSION, PROTOCOL_VERSION);
    ASSERT_SAME(W_SUITE, SUITE_CHACHA20POLY1305);
    ASSERT_SAME(W_MIN_BLOCK_LIMIT, FLOW_MIN_BLOCK_LIMIT);
    ASSERT_SAME(W_RESUMES, HELLO_RESUMES);
    ASSERT_SAME(W_PADDED_BYTES, HELLO_PADDED_BYTES);
    ASSERT_SAME(W_TICKET_OVERHEAD, HELLO_TICKET_OVERHEAD);
    ASSERT_SAME(W_COOKIE, FRAME_COOKIE);
    ASSERT_SAME(W_NOTICE, FRAME_NOTICE);
    ASSERT_SAME(W_READING, FRAME_READING);
    ASSERT_SAME(W_FEATURE_MAIL, FEATURE_MAIL);
    ASSERT_SAME(W_FEATURE_SLEEPER, FEATURE_SLEEPER);
    ASSERT_SAME(W_FEATURE_TICKETS, FEATURE_TICKETS);
    ASSERT_SAME(W_FEATURE_RENEWAL, FEATURE_PROFILE_RENEWAL);
    ASSERT_SAME(W_REASON_QUOTA, WIRE__REASON__QUOTA);
    ASSERT_SAME(W_REASON_BUSY, WIRE__REASON__BUSY);
    ASSERT_SAME(W_REASON_MEMORY_FULL, WIRE__REASON__MEMORY_FULL);
    ASSERT_SAME(W_REASON_MALFORMED, WIRE__REASON__MALFORMED);
    ASSERT_SAME(W_KEEP_HEADER_BYTES, KEEP_HEADER_BYTES);
    ASSERT_SAME(W_KEPT_BYTES, KEPT_BYTES);
    ASSERT_SAME(W_KEPT_TIME_OFFSET, KEPT_TIME_OFFSET);
    ASSERT_SAME(W_MAIL_HEADER_BYTES, MAIL_HEADER_BYTES);
    ASSERT_SAME(W_MAIL_TIME_OFFSET, MAIL_STORED_TIME_OFFSET);
    ASSERT_SAME(W_MAIL_TOPIC_LENGTH_OFFSET, MAIL_TOPIC_LENGTH_OFFSET);
    ASSERT_SAME(W_DECLINE, FRAME_DECLINE);
    ASSERT_SAME(W_OVERSIZED_MAIL_LEFT, READING_OVERSIZED_MAIL_SKIPPED);
    ASSERT_SAME(W_READING_NOT_ACTIVE, READING_NOT_ACTIVE);
    ASSERT_SAME(W_FEATURE_TOPICS, FEATURE_TOPICS);
    ASSERT_SAME(W_SUBSCRIBED, FRAME_SUBSCRIBED);
    ASSERT_SAME(W_PUBLISH_HEADER_BYTES, PUBLISH_HEADER_BYTES);
    ASSERT_SAME(W_PUBLISHED_STORED_AT, PUBLISHED_STORED_OFFSET);
    ASSERT_SAME(W_PUBLISHED_REFUSED_OFFSET, PUBLISHED_REFUSED_OFFSET);
    ASSERT_SAME(W_SUBSCRIBE_HEADER_BYTES, SUBSCRIBE_HEADER_BYTES);
    ASSERT_SAME(W_UNSUBSCRIBE_DURABLE, ACTION_END_DURABLE);
    ASSERT_SAME(W_DISPOSITION_NACK, DISPOSITION_NACK);
    ASSERT_SAME(1 << W_DELIVERY_SEQUENCE_STEP_BITS, MAIL_SEQUENCE_STEP);
    ASSERT_SAME(W_PROFILE_CREDENTIAL_OFFSET, BINARY_PROFILE_HEADER_BYTES);
    for (unsigned status = 0; status < STORE_STATUS_END; status++)
        ASSERT_SAME(status < 32 && (W_RETRYABLE_STATUSES >> status & 1), mail_status_is_retryable(status));
}

static void field_numbers_match_proto_file(void **state) {
    (void)state;
    ASSERT_FIELD_NUMBER(W_CREDENTIAL_SEND_TO, credential, "send_to");
    ASSERT_FIELD_NUMBER(W_CREDENTIAL_KEY, credential, "public_key");
    ASSERT_FIELD_NUMBER(W_CREDENTIAL_ISSUED, credential, "issued_us");
    ASSERT_FIELD_NUMBER(W_CREDENTIAL_RENEWED, credential, "renewed_us");
    ASSERT_FIELD_NUMBER(W_PART_RELAYS, profile_part, "relays");
    ASSERT_FIELD_NUMBER(W_CONTROL_PROFILE, control, "profile");
    ASSERT_FIELD_NUMBER(W_HELLO_PORT, hello, "port");
    ASSERT_FIELD_NUMBER(W_HELLO_RENEWS, hello, "renews");
    ASSERT_FIELD_NUMBER(W_HELLO_PADDING, hello, "padding");
    ASSERT_FIELD_NUMBER(W_GRANT_TICKET, grant, "ticket");
    ASSERT_FIELD_NUMBER(W_GRANT_TICKET_SECRET, grant, "ticket_secret");
    ASSERT_FIELD_NUMBER(W_LIMITS_BLOCKS, limits, "block_limit");
    ASSERT_FIELD_NUMBER(W_LIMITS_DATAGRAM, limits, "max_datagram");
    ASSERT_FIELD_NUMBER(W_REFUSAL_RETRY_AFTER, refusal, "retry_after_ms");
    ASSERT_FIELD_NUMBER(W_REFUSAL_FINAL, refusal, "final");
    ASSERT_FIELD_NUMBER(W_CONTROL_CLOSE, control, "close");
    ASSERT_FIELD_NUMBER(W_CONTROL_RENEW, control, "renew");
    ASSERT_FIELD_NUMBER(W_CONTROL_SWITCH_KEY, control, "switch_key");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wire_constants_match_relay_definitions),
        cmocka_unit_test(field_numbers_match_proto_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

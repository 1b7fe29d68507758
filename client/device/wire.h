/* The protocol's numbers and layouts, as far as a device uses them. This folder must build alone, so they are repeated
 * from proto/, and tests/wire_test.c compares the two. */
#ifndef THRONG_DEVICE_WIRE_H
#define THRONG_DEVICE_WIRE_H

enum { W_VERSION = 1, W_SUITE = 6, W_KEY_BYTES = 32, W_TAG_BYTES = 16 };
enum { W_LENGTH_AT = 2, W_SESSION_AT = 4, W_DIRECTION_AT = 8, W_SEQUENCE_AT = 12, W_HEADER_BYTES = 16 };
enum { W_RECORD_OVERHEAD = W_HEADER_BYTES + W_TAG_BYTES, W_MIN_BLOCK_LIMIT = 4096 };

enum {
    W_HELLO = 1,
    W_WELCOME = 2,
    W_COOKIE = 3,
    W_REJECT = 4,
    W_MESSAGE = 16,
    W_ACK = 17,
    W_NOTICE = 18,
    W_CONTROL = 19,
    W_DECLINE = 22,
    W_KEEP = 23,
    W_KEPT = 24,
    W_READ = 25,
    W_MAIL = 26,
    W_SETTLE = 27,
    W_READING = 28,
    W_PUBLISH = 31,
    W_SUBSCRIBE = 32,
    W_SUBSCRIBED = 33
};

enum {
    W_FEATURE_MAIL = 0x02,
    W_FEATURE_SLEEPER = 0x04,
    W_FEATURE_TICKETS = 0x08,
    W_FEATURE_RENEWAL = 0x10,
    W_FEATURE_TOPICS = 0x20
};
enum { W_REASON_QUOTA = 10, W_REASON_BUSY = 11, W_REASON_MEMORY_FULL = 12 };
enum { W_REASON_MALFORMED = 19, W_REASON_UNKNOWN_SESSION = 20 };

enum { W_RESUMES = 0x80, W_COOKIE_BYTES = 16, W_RANDOM_BYTES = 16, W_PADDED_BYTES = 512, W_TICKET_ROOM = 192 };

enum { W_WANTS_ACK = 0x01, W_STREAM = 0x02, W_MESSAGE_HEAD_BYTES = 16 };
enum { W_KEEP_HEAD_BYTES = 33, W_KEPT_STATUS_AT = 12, W_KEPT_TIME_AT = 13, W_KEPT_BYTES = 21, W_MAIL_WAITS = 0x01 };
enum { W_UNTIL_EMPTY = 0x01, W_TURN_STEP_BITS = 16 };
enum { W_MAIL_IS_OUT = 0x01, W_OVERSIZED_MAIL_LEFT = 0x02, W_READING_NOT_ACTIVE = 0x04 };
enum { W_TAKEN = 0, W_GIVEN_BACK = 1 };
enum {
    W_MAIL_NUMBER_AT = 8,
    W_MAIL_KEPT_AT = 16,
    W_MAIL_SENDER_AT = 24,
    W_MAIL_NAME_LENGTH_AT = 36,
    W_MAIL_TOPIC_LENGTH_AT = 37,
    W_MAIL_HEAD_BYTES = 39
};

enum { W_PUBLISH_HEAD_BYTES = 22, W_RETAIN = 0x01, W_PUBLISHED_REFUSED_AT = 25, W_PUBLISHED_BYTES = 29 };
enum { W_PUBLISHED_STORED_AT = 21 };
enum { W_SUBSCRIBE_HEAD_BYTES = 11, W_BEGIN_KEPT = 2, W_END_KEPT = 3 };

/* READING and SUBSCRIBED both start so. */
enum { W_ANSWER_STATUS_AT = 4, W_ANSWER_BYTES = 5 };

/* A bit for each status after which the same request may succeed. */
#define W_PASSING_STATUSES (1UL << 11 | 1UL << 12 | 1UL << 17 | 1UL << 19 | 1UL << 20 | 1UL << 25)

/* Field numbers of throng.proto. */
enum { W_SIGNED_BODY = 1 };
enum {
    W_CREDENTIAL_NAME = 1,
    W_CREDENTIAL_KEY = 3,
    W_CREDENTIAL_ISSUED = 4,
    W_CREDENTIAL_SEND_TO = 8,
    W_CREDENTIAL_RENEWED = 17
};
enum {
    W_PART_RENEWED = 1,
    W_PART_INDEX = 2,
    W_PART_LAST = 3,
    W_PART_RELAY_KEY = 4,
    W_PART_CREDENTIAL = 5,
    W_PART_RELAYS = 6
};
enum {
    W_HELLO_CREDENTIAL = 1,
    W_HELLO_SUITE = 2,
    W_HELLO_PORT = 3,
    W_HELLO_RENEWS = 6,
    W_HELLO_PADDING = 7,
    W_HELLO_FEATURES = 8
};
enum { W_WELCOME_GRANT = 1, W_WELCOME_REFUSAL = 2 };
enum {
    W_GRANT_SESSION = 1,
    W_GRANT_KEY = 2,
    W_GRANT_SUITE = 4,
    W_GRANT_LIMITS = 5,
    W_GRANT_TICKET = 13,
    W_GRANT_TICKET_SECRET = 14
};
enum { W_LIMITS_BLOCKS = 3, W_LIMITS_DATAGRAM = 5, W_LIMITS_FEATURES = 7 };
enum { W_REFUSAL_REASON = 1, W_REFUSAL_RETRY_AFTER = 3, W_REFUSAL_FINAL = 4 };
enum {
    W_CONTROL_CONFIRM = 1,
    W_CONTROL_PING = 3,
    W_CONTROL_PONG = 4,
    W_CONTROL_CLOSE = 5,
    W_CONTROL_RENEW = 6,
    W_CONTROL_SWITCH_KEY = 7,
    W_CONTROL_PROFILE = 26
};

/* A binary profile: "thrg", the format, and then these. */
enum {
    W_PROFILE_FORMAT = 1,
    W_PROFILE_HAS_SECRET_AT = 5,
    W_PROFILE_CREDENTIAL_LENGTH_AT = 6,
    W_PROFILE_RELAYS_LENGTH_AT = 8,
    W_PROFILE_SECRET_AT = 10,
    W_PROFILE_PUBLIC_AT = 42,
    W_PROFILE_RELAY_KEY_AT = 74,
    W_PROFILE_CREDENTIAL_AT = 106
};

#endif

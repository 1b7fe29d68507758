/* Formats of the store requests that concern topics. Each request's `sender` is the name that it acts for. */
#ifndef THRONG_SERVER_STORE_TOPICS_TOPICS_H
#define THRONG_SERVER_STORE_TOPICS_TOPICS_H

#include "proto/wire/publish.h"

/* STORE_PUBLISH: the plaintext and flags of a PUBLISH; requires group_text and sender_text. The response is the KEPT.
 * If the publication is to go to live subscribers (a duplicate is not), the flags and plaintext of their PUBLICATION
 * follow. With PUBLISH_BY_RELAY the relay itself publishes: there is no series, no sender and no PUBLICATION. */
enum { PUBLISH_BY_RELAY = 0x80 };
enum { PUBLISHED_FLAGS_OFFSET = PUBLISHED_BYTES, PUBLISHED_PLAINTEXT_OFFSET = PUBLISHED_BYTES + 1 };

/* STORE_SUBSCRIBE: this header, the subscriber's rights, and the plaintext and flags of a SUBSCRIBE; requires
 * group_text and sender_text. The relay adds the flag SUBSCRIBER_BACKPRESSURE if the subscriber's credential has that
 * right. */
enum { SUBSCRIBER_BACKPRESSURE = 0x80 };
enum {
    SUBSCRIBER_ISSUED_OFFSET = 0,
    SUBSCRIBER_MAX_COUNT_OFFSET = 8,
    SUBSCRIBER_RIGHTS_LENGTH_OFFSET = 16,
    SUBSCRIBER_RENEWED_OFFSET = 18,
    SUBSCRIBER_EXPIRES_OFFSET = 26,
    SUBSCRIBER_HEADER_BYTES = 30
};

/* STORE_DROP_COPIES: this header and the consumer's rights; requires group_text and sender_text. Starting at the given
 * message number, it removes the mailbox's copies of publications that the rights do not allow, examining at most
 * DROP_MAX_ROWS. */
enum { DROP_PORT_OFFSET = 0, DROP_NUMBER_OFFSET = 4, DROP_HEADER_BYTES = 12 };

/* Operator requests. The body of STORE_REMOVE_SUBSCRIPTIONS is a filter, or empty for all of the name's subscriptions.
 * The body of STORE_REMOVE_RETAINED is a filter over the group's retained values. The response is the count removed, at
 * most REMOVE_MAX_PER_REQUEST, so send the request again until it is 0. */
enum { REMOVED_BYTES = 4 };

#endif

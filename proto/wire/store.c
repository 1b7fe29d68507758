#include "proto/wire/store.h"

#include "common/bytes.h"

enum { ID_BYTES = 4 };
enum { REQUEST_CHANGE_OFFSET = 4, REQUEST_KEY_LENGTH_OFFSET = 5, REQUEST_READ_LENGTH_OFFSET = 6 };
enum { RESPONSE_STATUS_OFFSET = 4, RESPONSE_FLAGS_OFFSET = 5, RESPONSE_CHANGED = 0x01 };

static const struct {
    const char *label, *text;
} statuses[STORE_STATUS_END + 1] = {
    [STORE_OK] = {"ok", "done"},
    [STORE_MISSING] = {"missing", "no such key in the store; check the key, and that its owner is in this group"},
    [STORE_QUOTA] = {"quota", "this name's store quota is full; delete some keys, or ask the relay's operator to raise "
                              "store.quota_bytes or store.quota_keys"},
    [STORE_FULL] = {"store_full",
                    "the relay's store is full; delete some keys, or ask its operator to raise store.max_size"},
    [STORE_DISK_FULL] = {"disk_full", "the relay's disk is full; ask its operator to free some space"},
    [STORE_DISK_ERROR] =
        {"disk_error",
         "the relay's disk failed, so a write may or may not have been committed; ask its operator to check its log"},
    [STORE_CORRUPT] = {"damaged", "the relay's store file is corrupt; ask its operator to restore it from a backup"},
    [STORE_WRONG_KEY] =
        {"wrong_key",
         "the relay's store was sealed under another store key; ask its operator to restore the right store.key"},
    [STORE_UNAVAILABLE] = {"unavailable", "the relay could not open its store; ask its operator to check its log"},
    [STORE_DISABLED] = {"off", "this relay's store is disabled; ask its operator to set store.enabled = on"},
    [STORE_NOT_ALLOWED] = {"not_allowed", "this profile is not allowed to use the store in that way; renew it with "
                                          "--store read or --store write"},
    [STORE_BUSY] = {"busy", "the store is busy, or this client is not reading its responses; try again later"},
    [STORE_RATE_LIMITED] = {"rate_limited",
                            "this client is over the relay's rate limit; send store requests more slowly"},
    [STORE_TOO_LARGE] = {"too_large",
                         "the key or the value is too large; the limits are 255 bytes for a key and 32768 for a value"},
    [STORE_TOO_LARGE_FOR_UDP] = {"too_large_for_udp", "the value is too large for a UDP datagram; use TCP"},
    [STORE_REORDERED] = {"overtaken", "the write arrived after a later datagram, so it was not applied; send it again"},
    [STORE_MALFORMED] = {"malformed", "the store request is malformed; give it a key of at least one byte, and check "
                                      "that the relay is not older than the client"},
    [STORE_NO_NODE] = {"no_store_node",
                       "no node that hosts the store can be reached; try again later, or ask the relay's operator to "
                       "check PostgreSQL, or that one node has backplane.store = true"},
    [STORE_TWO_NODES] = {"two_store_nodes", "two nodes host a store, so neither is used; ask the relay's operator to "
                                            "set backplane.store = true on one node only"},
    [STORE_NODE_LOST] =
        {"store_node_lost",
         "the node that hosts the store was lost, so a write may or may not have been committed; try again later"},
    [STORE_GAP] = {"gap", "an earlier message of the series has not been stored; send that one first"},
    [STORE_MAILBOX_FULL] = {"mailbox_full", "the mailbox is full; have its owner read it, or ask the relay's operator "
                                            "to raise mail.inbox_messages or mail.inbox_bytes"},
    [STORE_SENDER_FULL] = {"sender_full", "too much mail sent by this name is unread; wait, or ask the relay's "
                                          "operator to raise mail.sender_messages or mail.sender_bytes"},
    [STORE_TTL_TOO_LONG] =
        {"ttl_too_long",
         "the time to live exceeds the relay's limit; shorten it, or ask the relay's operator to raise mail.max_ttl"},
    [STORE_MAY_NOT_SEND] = {"may_not_send",
                            "this profile is not allowed to send to that name; renew it with --send-to or --to-anyone"},
    [STORE_CONSUMER_ENDED] = {"reading_ended",
                              "the relay has stopped delivering mail to this client; start reading the mailbox again"},
    [STORE_BAD_TOPIC] = {"bad_topic", "the topic or filter is not valid; use up to 480 bytes of printable UTF-8 in up "
                                      "to 32 levels, with + and # only as whole levels of a filter"},
    [STORE_TOPIC_NOT_ALLOWED] = {"topic_not_allowed", "this profile is not allowed that topic; renew it with --publish "
                                                      "FILTER to publish, or --subscribe FILTER to subscribe"},
    [STORE_TOO_MANY_SUBSCRIPTIONS] = {"too_many_subscriptions",
                                      "this client has too many subscriptions; end some, use a wildcard, or ask the "
                                      "relay's operator to raise topics.subscriptions"},
    [STORE_RETAINED_FULL] = {"retained_full",
                             "this name has too many retained values; retain an empty payload to remove one, or ask "
                             "the relay's operator to raise topics.retained_values or topics.retained_bytes"},
    [STORE_NODE_TOO_OLD] =
        {"store_node_too_old",
         "the node that hosts the store is too old for this request; ask the relay's operator to upgrade it"},
    [STORE_BACKPRESSURE] = {"backpressure", "nothing was published: the mailbox of a subscriber with --backpressure is "
                                            "full, or cannot accept this name's mail; retry once it has been read"},
    [STORE_UNKNOWN_RECIPIENT] = {"unknown_recipient",
                                 "the relay knows no client of that name in this group, or has revoked it; check the "
                                 "spelling, enrol it, or ask the relay's operator to set mail.unknown_recipients = on"},
    [STORE_STATUS_END] = {"other", "the store refused the request for a reason that this version does not know"},
};

struct byte_span byte_span_from_string(const char *text) {
    return (struct byte_span){(const uint8_t *)text, strlen(text)};
}

uint8_t *byte_span_copy(uint8_t *destination, struct byte_span span) {
    return span.length > 0 ? mempcpy(destination, span.data, span.length) : destination;
}

bool byte_span_has_prefix(struct byte_span span, struct byte_span prefix) {
    return span.length >= prefix.length && memcmp(span.data, prefix.data, prefix.length) == 0;
}

const char *store_status_get_label(unsigned status) {
    return statuses[MIN(status, (unsigned)STORE_STATUS_END)].label;
}

const char *store_status_get_text(unsigned status) {
    return statuses[MIN(status, (unsigned)STORE_STATUS_END)].text;
}

enum store_status kv_request_validate(const struct kv_request *request) {
    bool has_write = request->change != STORE_NO_CHANGE;
    if (request->change >= STORE_CHANGE_END || has_write != (request->key.length > 0) ||
        (request->change != STORE_PUT && request->value.length > 0) || (!has_write && request->read_key.length == 0))
        return STORE_MALFORMED;
    if (MAX(request->key.length, request->read_key.length) > STORE_MAX_KEY || request->value.length > STORE_MAX_VALUE)
        return STORE_TOO_LARGE;
    return STORE_OK;
}

size_t kv_request_get_size(const struct kv_request *request) {
    size_t read_bytes = request->read_key.length > 0 ? STORE_OWNER_BYTES + request->read_key.length : 0;
    return STORE_REQUEST_HEADER_BYTES + read_bytes + request->key.length + request->value.length;
}

size_t kv_request_encode(const struct kv_request *request, uint8_t *plaintext) {
    store_be32(plaintext, request->id);
    plaintext[REQUEST_CHANGE_OFFSET] = (uint8_t)request->change;
    plaintext[REQUEST_KEY_LENGTH_OFFSET] = (uint8_t)request->key.length;
    plaintext[REQUEST_READ_LENGTH_OFFSET] = (uint8_t)request->read_key.length;
    uint8_t *cursor = plaintext + STORE_REQUEST_HEADER_BYTES;
    if (request->read_key.length > 0) {
        store_be64(cursor, request->owner);
        cursor = byte_span_copy(cursor + STORE_OWNER_BYTES, request->read_key);
    }
    return (size_t)(byte_span_copy(byte_span_copy(cursor, request->key), request->value) - plaintext);
}

enum store_status kv_request_decode(const uint8_t *plaintext, size_t length, struct kv_request *request) {
    *request = (struct kv_request){.id = length >= ID_BYTES ? load_be32(plaintext) : 0};
    if (length < STORE_REQUEST_HEADER_BYTES)
        return STORE_MALFORMED;
    request->change = plaintext[REQUEST_CHANGE_OFFSET];
    request->key.length = plaintext[REQUEST_KEY_LENGTH_OFFSET];
    request->read_key.length = plaintext[REQUEST_READ_LENGTH_OFFSET];
    size_t value_offset = kv_request_get_size(request);
    if (value_offset > length)
        return STORE_MALFORMED;
    if (request->read_key.length > 0) {
        request->owner = load_be64(plaintext + STORE_REQUEST_HEADER_BYTES);
        request->read_key.data = plaintext + STORE_REQUEST_HEADER_BYTES + STORE_OWNER_BYTES;
    }
    request->key.data = plaintext + value_offset - request->key.length;
    request->value = (struct byte_span){plaintext + value_offset, length - value_offset};
    return kv_request_validate(request);
}

size_t kv_response_encode(const struct kv_response *response, uint8_t *plaintext) {
    store_be32(plaintext, response->id);
    plaintext[RESPONSE_STATUS_OFFSET] = (uint8_t)response->status;
    plaintext[RESPONSE_FLAGS_OFFSET] = response->changed ? RESPONSE_CHANGED : 0;
    return (size_t)(byte_span_copy(plaintext + STORE_RESPONSE_HEADER_BYTES, response->value) - plaintext);
}

bool kv_response_decode(const uint8_t *plaintext, size_t length, struct kv_response *response) {
    if (length < STORE_RESPONSE_HEADER_BYTES || length > STORE_MAX_RESPONSE)
        return false;
    *response =
        (struct kv_response){.id = load_be32(plaintext),
                             .status = plaintext[RESPONSE_STATUS_OFFSET],
                             .changed = (plaintext[RESPONSE_FLAGS_OFFSET] & RESPONSE_CHANGED) != 0,
                             .value = {plaintext + STORE_RESPONSE_HEADER_BYTES, length - STORE_RESPONSE_HEADER_BYTES}};
    return true;
}

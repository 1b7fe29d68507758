#include "server/store/packed.h"

#include "common/bytes.h"

enum { CALLER_ID_OFFSET = 0, KIND_OFFSET = 8, FLAGS_OFFSET = 9, BITS_OFFSET = 10 };
enum { REQUEST_MAX_RESPONSE_OFFSET = 11, REQUEST_TEXTS_OFFSET = 13, REQUEST_BIT_LOSSY = 0x01 };
enum {
    RESPONSE_STATUS_OFFSET = 11,
    RESPONSE_RECORD_KIND_OFFSET = 12,
    RESPONSE_BIT_HAS_CONSUMER = 0x01,
    RESPONSE_BIT_SOLICITED = 0x02
};

static const char *string_or_empty(const char *text) {
    return text != NULL ? text : "";
}

size_t store_request_get_packed_size(const struct store_request *request) {
    return REQUEST_TEXTS_OFFSET + strlen(string_or_empty(request->group_text)) +
           strlen(string_or_empty(request->sender_text)) + 2 + request->body.length;
}

void store_request_pack(const struct store_request *request, uint8_t *bytes) {
    store_be64(bytes + CALLER_ID_OFFSET, request->caller_id);
    bytes[KIND_OFFSET] = (uint8_t)request->kind;
    bytes[FLAGS_OFFSET] = request->flags;
    bytes[BITS_OFFSET] = request->is_lossy ? REQUEST_BIT_LOSSY : 0;
    store_be16(bytes + REQUEST_MAX_RESPONSE_OFFSET, (uint16_t)MIN(request->max_response, (size_t)UINT16_MAX));
    char *sender = stpcpy((char *)bytes + REQUEST_TEXTS_OFFSET, string_or_empty(request->group_text)) + 1;
    char *body = stpcpy(sender, string_or_empty(request->sender_text)) + 1;
    if (request->body.length > 0)
        memcpy(body, request->body.data, request->body.length);
}

bool store_request_unpack(struct byte_span bytes, struct store_request *request) {
    if (bytes.length < REQUEST_TEXTS_OFFSET)
        return false;
    const uint8_t *group = bytes.data + REQUEST_TEXTS_OFFSET, *end = bytes.data + bytes.length;
    const uint8_t *group_end = memchr(group, 0, (size_t)(end - group));
    const uint8_t *sender_end = group_end != NULL ? memchr(group_end + 1, 0, (size_t)(end - group_end - 1)) : NULL;
    if (sender_end == NULL)
        return false;
    *request = (struct store_request){.caller_id = load_be64(bytes.data + CALLER_ID_OFFSET),
                                      .kind = bytes.data[KIND_OFFSET],
                                      .flags = bytes.data[FLAGS_OFFSET],
                                      .is_lossy = (bytes.data[BITS_OFFSET] & REQUEST_BIT_LOSSY) != 0,
                                      .max_response = load_be16(bytes.data + REQUEST_MAX_RESPONSE_OFFSET),
                                      .group_text = (const char *)group,
                                      .sender_text = (const char *)group_end + 1,
                                      .body = {sender_end + 1, (size_t)(end - sender_end - 1)}};
    return true;
}

void store_response_pack(const struct store_response *response, uint8_t *bytes) {
    memset(bytes, 0, PACKED_RESPONSE_HEADER_BYTES);
    store_be64(bytes + CALLER_ID_OFFSET, response->caller_id);
    bytes[KIND_OFFSET] = (uint8_t)response->kind;
    bytes[FLAGS_OFFSET] = response->flags;
    bytes[BITS_OFFSET] = (response->has_consumer ? RESPONSE_BIT_HAS_CONSUMER : 0) |
                         (response->request_bytes > 0 ? RESPONSE_BIT_SOLICITED : 0);
    bytes[RESPONSE_STATUS_OFFSET] = (uint8_t)response->status;
    bytes[RESPONSE_RECORD_KIND_OFFSET] = response->record_kind;
    if (response->body.length > 0)
        memcpy(bytes + PACKED_RESPONSE_HEADER_BYTES, response->body.data, response->body.length);
}

bool store_response_unpack(struct byte_span bytes, struct store_response *response) {
    if (bytes.length < PACKED_RESPONSE_HEADER_BYTES)
        return false;
    *response = (struct store_response){
        .caller_id = load_be64(bytes.data + CALLER_ID_OFFSET),
        .kind = bytes.data[KIND_OFFSET],
        .flags = bytes.data[FLAGS_OFFSET],
        .has_consumer = (bytes.data[BITS_OFFSET] & RESPONSE_BIT_HAS_CONSUMER) != 0,
        .request_bytes = (bytes.data[BITS_OFFSET] & RESPONSE_BIT_SOLICITED) != 0,
        .status = bytes.data[RESPONSE_STATUS_OFFSET],
        .record_kind = bytes.data[RESPONSE_RECORD_KIND_OFFSET],
        .body = {bytes.data + PACKED_RESPONSE_HEADER_BYTES, bytes.length - PACKED_RESPONSE_HEADER_BYTES}};
    return true;
}

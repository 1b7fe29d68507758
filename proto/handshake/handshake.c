#include "proto/handshake/handshake.h"

#include <assert.h>
#include <sodium.h>

#include "proto/wire/arena.h"
#include "proto/wire/flow.h"

static const char prologue[] = "throng/1";
static_assert(PROTOCOL_VERSION == 1, "the prologue names the version");

enum { HELLO_FIELDS_MAX_BYTES = 32, MIN_KEEPALIVE_MS = 10, MIN_DATAGRAM = 512 };
static_assert(HELLO_MIN_BYTES + HELLO_FIELDS_MAX_BYTES + CREDENTIAL_MAX_BYTES <= FRAME_MAX_UNSEALED_BYTES,
              "the largest HELLO must fit in an unsealed frame");
static_assert(CREDENTIAL_MAX_BYTES + HELLO_TICKET_OVERHEAD + 3 <= FRAME_MAX_UNSEALED_BYTES,
              "the largest HELLO must fit with its ticket padding");
enum { WELCOME_OVERHEAD = FRAME_HEADER_BYTES + KEY_BYTES + NOISE_TAG_BYTES };

Wire__Grant grant_to_wire(const struct grant *grant, const struct suite *suite) {
    Wire__Grant wire = WIRE__GRANT__INIT;
    wire.session = grant->session;
    wire.key = make_bytes_field(grant->key, suite->key_bytes);
    wire.cluster_key = make_bytes_field(grant->cluster_key, suite->shares_key ? SUITE_SHARED_KEY_BYTES : 0);
    wire.port = grant->port;
    wire.renews = grant->rekeyed_session;
    return wire;
}

bool grant_from_wire(const Wire__Grant *wire, const struct suite *suite, struct grant *grant) {
    if (wire->session == 0 || wire->key.len != suite->key_bytes ||
        wire->cluster_key.len != (suite->shares_key ? SUITE_SHARED_KEY_BYTES : 0))
        return false;
    *grant = (struct grant){.session = wire->session, .port = wire->port, .rekeyed_session = wire->renews};
    if (wire->key.len > 0)
        memcpy(grant->key, wire->key.data, wire->key.len);
    if (suite->shares_key)
        memcpy(grant->cluster_key, wire->cluster_key.data, SUITE_SHARED_KEY_BYTES);
    return true;
}

size_t hello_pack(const struct hello *hello, size_t min_length, uint8_t payload[FRAME_MAX_UNSEALED_BODY]) {
    static const uint8_t zeros[HELLO_PADDED_BYTES];
    Wire__Hello wire = WIRE__HELLO__INIT;
    wire.credential = make_bytes_field(hello->credential.bytes, hello->credential.length);
    wire.suite = hello->suite;
    wire.port = hello->port;
    wire.any_port = hello->any_port;
    wire.gateway = hello->gateway;
    wire.renews = hello->rekeyed_session;
    wire.unsaved = hello->unsaved;
    wire.features = hello->features;
    size_t unpadded_length = wire__hello__get_packed_size(&wire);
    if (unpadded_length < min_length)
        wire.padding = make_bytes_field(zeros, min_length - unpadded_length);
    return wire__hello__pack(&wire, payload);
}

size_t handshake_write_hello(struct noise *noise, const struct keypair *key, const uint8_t *relay_key,
                             const struct hello *hello, bool padded, uint64_t token,
                             uint8_t frame[FRAME_MAX_UNSEALED_BYTES]) {
    size_t min_length = padded ? HELLO_PADDED_BYTES : HELLO_MIN_BYTES;
    if (hello->features & FEATURE_TICKETS)
        min_length = MAX(min_length, hello->credential.length + HELLO_TICKET_OVERHEAD);
    uint8_t payload[FRAME_MAX_UNSEALED_BODY];
    noise_init(noise, NOISE_IK, true, prologue, strlen(prologue), key, relay_key);
    size_t length = noise_write(noise, payload, hello_pack(hello, min_length - HELLO_MIN_BYTES, payload),
                                frame + HELLO_EPHEMERAL_OFFSET);
    if (length == 0)
        return 0;
    frame_write_header(frame,
                       (struct frame_header){FRAME_HELLO, PROTOCOL_VERSION, (uint16_t)(FRAME_COOKIE_BYTES + length),
                                             hello->rekeyed_session, token & ~FRAME_FROM_RELAY});
    memset(frame + HELLO_COOKIE_OFFSET, 0, FRAME_COOKIE_BYTES);
    return HELLO_EPHEMERAL_OFFSET + length;
}

/* Copies the suite, limits, ticket and keys from `wire`. Returns false if they conflict with `hello` or the limits are
 * unsafe. */
static bool read_grant(const Wire__Grant *wire, const struct hello *hello, struct welcome *welcome) {
    const struct suite *suite = suite_find_by_id(wire->suite);
    const Wire__Limits *limits = wire->limits;
    /* The relay may choose the suite, but never SUITE_NONE unless the client requested it. */
    if (suite == NULL || limits == NULL || (hello->suite != 0 ? suite->id != hello->suite : suite->id == SUITE_NONE))
        return false;
    welcome->suite = suite;
    welcome->limits = (struct limits){.key_lifetime_ms = limits->key_lifetime_ms,
                                      .keepalive_ms = limits->keepalive_ms,
                                      .block_limit = MIN(limits->block_limit, suite->block_limit),
                                      .max_payload = MIN(limits->max_payload, (uint32_t)MESSAGE_MAX_PAYLOAD),
                                      .max_datagram = limits->max_datagram,
                                      .max_queue = limits->max_queue,
                                      .features = limits->features & hello->features};
    if (wire->ticket.len > 0 && wire->ticket.len <= TICKET_MAX_BYTES && wire->ticket_secret.len == KEY_BYTES) {
        welcome->ticket.length = wire->ticket.len;
        memcpy(welcome->ticket.bytes, wire->ticket.data, wire->ticket.len);
        memcpy(welcome->ticket.secret, wire->ticket_secret.data, KEY_BYTES);
    }
    return limits->block_limit >= FLOW_MIN_BLOCK_LIMIT && limits->keepalive_ms >= MIN_KEEPALIVE_MS &&
           limits->max_datagram >= MIN_DATAGRAM && wire->session != hello->rekeyed_session &&
           grant_from_wire(wire, handshake_get_suite(suite, hello->gateway), &welcome->grant);
}

void welcome_unpack(const uint8_t *payload, size_t length, const struct hello *hello, struct welcome *welcome) {
    struct arena arena;
    const Wire__Welcome *wire = arena_unpack(&arena, &wire__welcome__descriptor, payload, length);
    *welcome = (struct welcome){.refusal = refusal_from_reason(WIRE__REASON__MALFORMED)};
    if (wire != NULL && wire->answer_case == WIRE__WELCOME__ANSWER_REFUSAL)
        welcome->refusal = refusal_from_wire(wire->refusal);
    else if (wire != NULL && wire->answer_case == WIRE__WELCOME__ANSWER_GRANT)
        welcome->granted = read_grant(wire->grant, hello, welcome);
    arena_wipe(&arena);
}

bool handshake_read_welcome(struct noise *noise, const struct hello *hello, const uint8_t *frame, size_t size,
                            struct welcome *welcome) {
    uint8_t payload[FRAME_MAX_UNSEALED_BODY];
    size_t length;
    if (size < FRAME_HEADER_BYTES || size > FRAME_MAX_UNSEALED_BYTES || frame[1] != PROTOCOL_VERSION ||
        !noise_read(noise, frame + FRAME_HEADER_BYTES, size - FRAME_HEADER_BYTES, payload, &length))
        return false;
    welcome_unpack(payload, length, hello, welcome);
    sodium_memzero(payload, length);
    return true;
}

bool hello_unpack(const uint8_t *payload, size_t length, struct hello *hello) {
    struct arena arena;
    const Wire__Hello *wire = arena_unpack(&arena, &wire__hello__descriptor, payload, length);
    if (wire == NULL)
        return false;
    *hello = (struct hello){.suite = wire->suite,
                            .port = wire->port,
                            .rekeyed_session = wire->renews,
                            .features = wire->features,
                            .any_port = wire->any_port,
                            .unsaved = wire->unsaved,
                            .gateway = wire->gateway};
    /* An oversized credential is left empty, and is later refused as malformed. */
    if (wire->credential.len > 0 && wire->credential.len <= CREDENTIAL_MAX_BYTES) {
        hello->credential.length = wire->credential.len;
        memcpy(hello->credential.bytes, wire->credential.data, wire->credential.len);
    }
    return true;
}

bool handshake_read_hello(struct noise *noise, const struct keypair *keys, size_t key_count, const uint8_t *frame,
                          size_t size, struct hello *hello) {
    if (size < HELLO_MIN_BYTES || size > FRAME_MAX_UNSEALED_BYTES)
        return false;
    uint8_t payload[FRAME_MAX_UNSEALED_BODY];
    size_t length;
    for (size_t i = 0; i < key_count; i++) {
        noise_init(noise, NOISE_IK, false, prologue, strlen(prologue), &keys[i], NULL);
        /* The header's session id routes the frame before decryption, so it must match the authenticated value. */
        if (noise_read(noise, frame + HELLO_EPHEMERAL_OFFSET, size - HELLO_EPHEMERAL_OFFSET, payload, &length))
            return hello_unpack(payload, length, hello) && hello->rekeyed_session == frame_read_header(frame).session;
    }
    return false;
}

size_t handshake_write_response_header(const uint8_t *request, enum frame_kind kind, size_t body_length,
                                       uint8_t *frame) {
    struct frame_header request_header = frame_read_header(request);
    frame_write_header(frame,
                       (struct frame_header){(uint8_t)kind, PROTOCOL_VERSION, (uint16_t)body_length,
                                             request_header.session, request_header.sequence | FRAME_FROM_RELAY});
    return FRAME_HEADER_BYTES + body_length;
}

size_t welcome_pack(struct welcome *welcome, bool gateway, size_t max_length,
                    uint8_t payload[FRAME_MAX_UNSEALED_BODY]) {
    Wire__Welcome wire = WIRE__WELCOME__INIT;
    Wire__Limits limits = WIRE__LIMITS__INIT;
    Wire__Grant grant;
    Wire__Refusal refusal;
    if (welcome->granted) {
        limits.keepalive_ms = welcome->limits.keepalive_ms;
        limits.key_lifetime_ms = welcome->limits.key_lifetime_ms;
        limits.block_limit = welcome->limits.block_limit;
        limits.max_payload = welcome->limits.max_payload;
        limits.max_datagram = welcome->limits.max_datagram;
        limits.max_queue = welcome->limits.max_queue;
        limits.features = welcome->limits.features;
        grant = grant_to_wire(&welcome->grant, handshake_get_suite(welcome->suite, gateway));
        grant.suite = welcome->announce_as_scheme2 ? SUITE_SCHEME2 : welcome->suite->id;
        grant.limits = &limits;
        wire.answer_case = WIRE__WELCOME__ANSWER_GRANT;
        wire.grant = &grant;
        grant.ticket = make_bytes_field(welcome->ticket.bytes, welcome->ticket.length);
        grant.ticket_secret = make_bytes_field(welcome->ticket.secret, KEY_BYTES);
        if (welcome->ticket.length == 0 || wire__welcome__get_packed_size(&wire) > max_length)
            grant.ticket.len = grant.ticket_secret.len = 0;
    } else {
        refusal = refusal_to_wire(&welcome->refusal);
        wire.answer_case = WIRE__WELCOME__ANSWER_REFUSAL;
        wire.refusal = &refusal;
    }
    return wire__welcome__pack(&wire, payload);
}

size_t handshake_write_welcome(struct noise *noise, const uint8_t *request, bool gateway, struct welcome *welcome,
                               uint8_t *frame) {
    uint8_t payload[FRAME_MAX_UNSEALED_BODY];
    size_t max_length = unsealed_frame_get_size(request) - WELCOME_OVERHEAD;
    size_t length =
        noise_write(noise, payload, welcome_pack(welcome, gateway, max_length, payload), frame + FRAME_HEADER_BYTES);
    sodium_memzero(payload, sizeof payload);
    return length == 0 ? 0 : handshake_write_response_header(request, FRAME_WELCOME, length, frame);
}

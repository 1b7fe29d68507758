/* Encoding and decoding of HELLO and WELCOME frames, for both client and relay. Admission policy is in the relay. */
#ifndef THRONG_PROTO_HANDSHAKE_HANDSHAKE_H
#define THRONG_PROTO_HANDSHAKE_HANDSHAKE_H

#include "proto/handshake/noise.h"
#include "proto/identity/credential.h"
#include "proto/wire/features.h"
#include "proto/wire/frame.h"

enum {
    HELLO_COOKIE_OFFSET = FRAME_HEADER_BYTES,
    HELLO_EPHEMERAL_OFFSET = HELLO_COOKIE_OFFSET + FRAME_COOKIE_BYTES,
    HELLO_MIN_BYTES = HELLO_EPHEMERAL_OFFSET + NOISE_MAX_OVERHEAD,
    HELLO_PADDED_BYTES = 512,
    HELLO_TICKET_OVERHEAD = 192, /* minimum by which a ticket-requesting HELLO exceeds its credential */
    WELCOME_MAX_BYTES = 384,     /* without a ticket; smaller than a padded HELLO */
    TICKET_MAX_BYTES = 864,
};

struct hello {
    struct signed_credential credential;
    uint32_t suite; /* 0: the relay chooses */
    uint32_t port;
    uint32_t rekeyed_session;
    uint32_t features; /* FEATURE_* bits that the client requests */
    bool any_port;
    bool gateway;
    bool unsaved;
};

struct limits {
    uint64_t key_lifetime_ms;
    uint32_t keepalive_ms, block_limit, max_payload, max_datagram, max_queue;
    uint32_t features; /* the subset of the Hello's features that the relay accepts */
};

/* A session id and its keys. The owner must wipe it. */
struct grant {
    uint32_t session;
    uint32_t port, rekeyed_session; /* gateway sessions only */
    uint8_t key[SUITE_MAX_KEY_BYTES];
    uint8_t cluster_key[SUITE_SHARED_KEY_BYTES];
};

/* A client's resumption state. `bytes` is opaque to the client. The owner must wipe it. */
struct ticket {
    size_t length; /* 0 if there is no ticket */
    uint8_t secret[KEY_BYTES];
    uint8_t bytes[TICKET_MAX_BYTES];
};

struct welcome {
    bool granted;
    struct refusal refusal;    /* if not granted */
    const struct suite *suite; /* the link's data suite */
    bool announce_as_scheme2;  /* announce scheme0 as scheme2, to a client that did not request it and may predate it */
    struct limits limits;
    struct grant grant;
    struct ticket ticket;
};

/* Returns the total size of the unsealed frame whose header is at `frame`. */
static inline size_t unsealed_frame_get_size(const uint8_t *frame) {
    return FRAME_HEADER_BYTES + (size_t)frame_read_header(frame).length;
}

/* Returns the suite of the session that a handshake opens. A gateway's control session always uses
 * ChaCha20-Poly1305. */
static inline const struct suite *handshake_get_suite(const struct suite *data_suite, bool gateway) {
    return gateway ? suite_find_by_id(SUITE_CHACHA20POLY1305) : data_suite;
}

/* Returns the protobuf form of `grant`, which borrows its keys. `suite` is the granted session's. */
Wire__Grant grant_to_wire(const struct grant *grant, const struct suite *suite);

/* Copies `wire` into `grant`. Returns false if the session id is 0 or a key length does not match `suite`. */
MUST_USE bool grant_from_wire(const Wire__Grant *wire, const struct suite *suite, struct grant *grant);

/* Client: initializes `noise` and writes a HELLO without a cookie. Set `padded` for UDP. The relay echoes `token`.
 * Returns the frame's size, or 0 if `relay_key` is invalid. */
MUST_USE size_t handshake_write_hello(struct noise *noise, const struct keypair *key, const uint8_t *relay_key,
                                      const struct hello *hello, bool padded, uint64_t token,
                                      uint8_t frame[FRAME_MAX_UNSEALED_BYTES]);

/* Client: decrypts a WELCOME. Returns false, leaving `noise` unchanged, if `frame` is not the relay's response or is a
 * duplicate. A grant that does not match `hello`, or has unsafe limits, is converted to a refusal. */
MUST_USE bool handshake_read_welcome(struct noise *noise, const struct hello *hello, const uint8_t *frame, size_t size,
                                     struct welcome *welcome);

/* Relay: decrypts a HELLO, trying each of `keys`. On success `noise->remote` is the client's static key. */
MUST_USE bool handshake_read_hello(struct noise *noise, const struct keypair *keys, size_t key_count,
                                   const uint8_t *frame, size_t size, struct hello *hello);

/* Relay: writes the WELCOME for the HELLO whose header is at `request`. Returns the frame's size, or 0 if the client's
 * keys are invalid. `frame` must hold WELCOME_MAX_BYTES and, with a ticket, the size of the HELLO. The ticket is
 * omitted if it would make the response larger than the HELLO. */
MUST_USE size_t handshake_write_welcome(struct noise *noise, const uint8_t *request, bool gateway,
                                        struct welcome *welcome, uint8_t *frame);

/* Relay: writes the header of an unsealed response to the frame at `request`. Returns the response's total size. */
size_t handshake_write_response_header(const uint8_t *request, enum frame_kind kind, size_t body_length,
                                       uint8_t *frame);

/* Packs the HELLO payload, padded if necessary to slightly over `min_length`, and returns its length. The payload
 * codecs are shared with resumption.h, which seals them differently. */
size_t hello_pack(const struct hello *hello, size_t min_length, uint8_t payload[FRAME_MAX_UNSEALED_BODY]);

/* Unpacks a HELLO payload. Returns false if it is malformed. */
MUST_USE bool hello_unpack(const uint8_t *payload, size_t length, struct hello *hello);

/* Packs the WELCOME payload and returns its length. Omits the ticket if the payload would exceed `max_length`. */
size_t welcome_pack(struct welcome *welcome, bool gateway, size_t max_length, uint8_t payload[FRAME_MAX_UNSEALED_BODY]);

/* Unpacks a WELCOME payload. A malformed payload or an invalid grant yields a MALFORMED refusal. */
void welcome_unpack(const uint8_t *payload, size_t length, const struct hello *hello, struct welcome *welcome);

#endif

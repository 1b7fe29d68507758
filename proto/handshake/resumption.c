#include "proto/handshake/resumption.h"

#include <assert.h>
#include <sodium.h>

enum {
    TAG_BYTES = crypto_aead_chacha20poly1305_IETF_ABYTES,
    WELCOME_OFFSET = FRAME_HEADER_BYTES + RESUMPTION_RANDOM_BYTES
};
static_assert(RESUMPTION_TICKET_OFFSET + TICKET_MAX_BYTES + 64 + TAG_BYTES <= FRAME_MAX_UNSEALED_BYTES,
              "the largest ticket and a Hello must fit in an unsealed frame");

/* A zero nonce is safe: each key is derived from fresh random bytes and seals only one message. */
static const uint8_t nonce[crypto_aead_chacha20poly1305_IETF_NPUBBYTES];

/* Starts an HMAC-SHA-256 key derivation from `secret`, with `label` for domain separation. */
static void begin_derivation(crypto_auth_hmacsha256_state *state, const uint8_t *secret, const char *label) {
    crypto_auth_hmacsha256_init(state, secret, KEY_BYTES);
    crypto_auth_hmacsha256_update(state, (const uint8_t *)label, strlen(label));
}

/* Hashes the RESUMPTION_RANDOM_BYTES of `random`, writes the derived `key` and wipes `state`. */
static void finish_derivation(crypto_auth_hmacsha256_state *state, const uint8_t *random, uint8_t key[KEY_BYTES]) {
    crypto_auth_hmacsha256_update(state, random, RESUMPTION_RANDOM_BYTES);
    crypto_auth_hmacsha256_final(state, key);
    sodium_memzero(state, sizeof *state);
}

static void derive_hello_key(const uint8_t *secret, const uint8_t *request, uint8_t key[KEY_BYTES]) {
    crypto_auth_hmacsha256_state state;
    begin_derivation(&state, secret, "throng/1 hello");
    finish_derivation(&state, request + RESUMPTION_RANDOM_OFFSET, key);
}

/* Derives the WELCOME key from `request` and the relay's random bytes. Excludes the header and cookie, which may differ
 * between retransmissions. */
static void derive_welcome_key(const uint8_t *secret, const uint8_t *request, const uint8_t *response,
                               uint8_t key[KEY_BYTES]) {
    crypto_auth_hmacsha256_state state;
    begin_derivation(&state, secret, "throng/1 welcome");
    crypto_auth_hmacsha256_update(&state, request + RESUMPTION_RANDOM_OFFSET,
                                  unsealed_frame_get_size(request) - RESUMPTION_RANDOM_OFFSET);
    finish_derivation(&state, response + FRAME_HEADER_BYTES, key);
}

size_t resumption_write_hello(const struct ticket *ticket, const struct hello *hello, uint64_t token,
                              uint8_t frame[FRAME_MAX_UNSEALED_BYTES]) {
    uint8_t key[KEY_BYTES], payload[FRAME_MAX_UNSEALED_BODY];
    size_t sealed_offset = RESUMPTION_TICKET_OFFSET + ticket->length, length = hello_pack(hello, 0, payload);
    size_t size = sealed_offset + length + TAG_BYTES;
    assert(hello->credential.length == 0 && hello->rekeyed_session == 0);
    frame_write_header(frame,
                       (struct frame_header){FRAME_HELLO, PROTOCOL_VERSION | HELLO_RESUMES,
                                             (uint16_t)(size - FRAME_HEADER_BYTES), 0, token & ~FRAME_FROM_RELAY});
    memset(frame + HELLO_COOKIE_OFFSET, 0, FRAME_COOKIE_BYTES);
    randombytes_buf(frame + RESUMPTION_RANDOM_OFFSET, RESUMPTION_RANDOM_BYTES);
    store_be16(frame + RESUMPTION_TICKET_LENGTH_OFFSET, (uint16_t)ticket->length);
    memcpy(frame + RESUMPTION_TICKET_OFFSET, ticket->bytes, ticket->length);
    derive_hello_key(ticket->secret, frame, key);
    crypto_aead_chacha20poly1305_ietf_encrypt(frame + sealed_offset, NULL, payload, length,
                                              frame + RESUMPTION_RANDOM_OFFSET,
                                              sealed_offset - RESUMPTION_RANDOM_OFFSET, NULL, nonce, key);
    sodium_memzero(key, sizeof key);
    return size;
}

bool resumption_read_welcome(const uint8_t secret[KEY_BYTES], const uint8_t *request, const struct hello *hello,
                             const uint8_t *frame, size_t size, struct welcome *welcome) {
    if (size < WELCOME_OFFSET + TAG_BYTES || size > FRAME_MAX_UNSEALED_BYTES || frame[1] != PROTOCOL_VERSION)
        return false;
    uint8_t key[KEY_BYTES], payload[FRAME_MAX_UNSEALED_BODY];
    size_t length = size - WELCOME_OFFSET - TAG_BYTES;
    derive_welcome_key(secret, request, frame, key);
    bool opened = crypto_aead_chacha20poly1305_ietf_decrypt(payload, NULL, NULL, frame + WELCOME_OFFSET,
                                                            length + TAG_BYTES, NULL, 0, nonce, key) == 0;
    if (opened) {
        welcome_unpack(payload, length, hello, welcome);
        welcome->ticket.length = 0; /* otherwise a stolen ticket could be extended indefinitely */
    }
    sodium_memzero(key, sizeof key);
    sodium_memzero(payload, length);
    return opened;
}

size_t resumption_get_ticket_length(const uint8_t *request) {
    size_t size = unsealed_frame_get_size(request);
    if (size < RESUMPTION_TICKET_OFFSET + TAG_BYTES)
        return 0;
    size_t length = load_be16(request + RESUMPTION_TICKET_LENGTH_OFFSET);
    return length <= TICKET_MAX_BYTES && length <= size - RESUMPTION_TICKET_OFFSET - TAG_BYTES ? length : 0;
}

bool resumption_read_hello(const uint8_t secret[KEY_BYTES], const uint8_t *request, struct hello *hello) {
    size_t sealed_offset = RESUMPTION_TICKET_OFFSET + resumption_get_ticket_length(request);
    if (sealed_offset == RESUMPTION_TICKET_OFFSET || frame_read_header(request).session != 0)
        return false;
    uint8_t key[KEY_BYTES], payload[FRAME_MAX_UNSEALED_BODY];
    size_t sealed_length = unsealed_frame_get_size(request) - sealed_offset;
    derive_hello_key(secret, request, key);
    bool opened = crypto_aead_chacha20poly1305_ietf_decrypt(payload, NULL, NULL, request + sealed_offset, sealed_length,
                                                            request + RESUMPTION_RANDOM_OFFSET,
                                                            sealed_offset - RESUMPTION_RANDOM_OFFSET, nonce, key) == 0;
    sodium_memzero(key, sizeof key);
    return opened && hello_unpack(payload, sealed_length - TAG_BYTES, hello) && hello->rekeyed_session == 0;
}

size_t resumption_write_welcome(const uint8_t secret[KEY_BYTES], const uint8_t *request, bool gateway,
                                struct welcome *welcome, uint8_t frame[WELCOME_MAX_BYTES]) {
    uint8_t key[KEY_BYTES], payload[FRAME_MAX_UNSEALED_BODY];
    size_t length = welcome_pack(welcome, gateway, 0, payload);
    randombytes_buf(frame + FRAME_HEADER_BYTES, RESUMPTION_RANDOM_BYTES);
    derive_welcome_key(secret, request, frame, key);
    crypto_aead_chacha20poly1305_ietf_encrypt(frame + WELCOME_OFFSET, NULL, payload, length, NULL, 0, NULL, nonce, key);
    sodium_memzero(key, sizeof key);
    sodium_memzero(payload, length);
    return handshake_write_response_header(request, FRAME_WELCOME, RESUMPTION_RANDOM_BYTES + length + TAG_BYTES, frame);
}

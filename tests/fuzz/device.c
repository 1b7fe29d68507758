/* Fuzzes the device client with arbitrary relay input. The crypto primitives are stubs that accept every tag, so the
 * input reaches each parser. Buffers are allocated at exactly their declared size, to expose overruns. */
#include <stdlib.h>

#include "client/device/throng_device.h"
#include "fuzz/fuzz.h"
#include "proto/handshake/resumption.h"
#include "proto/identity/binary_profile.h"
#include "proto/wire/arena.h"
#include "proto/wire/publish.h"

enum action {
    RAW,
    UNSEALED,
    RECORD,
    KEEP,
    SEND,
    READ,
    WAIT,
    SLEEP,
    RESET,
    PROFILE,
    PUBLISH,
    SUBSCRIBE,
    ACTION_KIND_COUNT
};
enum { BUFFER_BYTES = THRONG_DEVICE_BUFFER_BYTES(256), TICKET_BYTES = 300, RENEWAL_BYTES = 400 };

static struct {
    struct throng_device device;
    struct throng_device_config config;
    struct throng_device_session session;
    uint8_t *ticket;
    uint8_t last_header[FRAME_HEADER_BYTES];
    uint32_t now_ms, sequence;
    unsigned transmit_count;
} harness;

bool throng_device_x25519(uint8_t result[32], const uint8_t secret[32], const uint8_t point[32]) {
    fuzz_read_bytes(secret, 32);
    memmove(result, point, 32);
    return true;
}

bool throng_device_sha256(uint8_t result[32], const struct throng_device_bytes *parts, size_t count) {
    for (size_t i = 0; i < count; i++)
        fuzz_read_bytes(parts[i].data, parts[i].size);
    memset(result, 7, 32);
    return true;
}

bool throng_device_hmac_sha256(uint8_t result[32], const uint8_t key[32], const struct throng_device_bytes *parts,
                               size_t count) {
    fuzz_read_bytes(key, 32);
    return throng_device_sha256(result, parts, count);
}

bool throng_device_open(const uint8_t key[32], const uint8_t nonce[12], struct throng_device_bytes associated,
                        uint8_t *text, size_t size) {
    fuzz_read_bytes(key, 32);
    fuzz_read_bytes(nonce, 12);
    fuzz_read_bytes(associated.data, associated.size);
    fuzz_read_bytes(text, size + 16);
    return true;
}

bool throng_device_seal(const uint8_t key[32], const uint8_t nonce[12], struct throng_device_bytes associated,
                        uint8_t *text, size_t size) {
    memset(text + size, 0, 16);
    return throng_device_open(key, nonce, associated, text, size);
}

static void on_transmit(void *user, const uint8_t *datagram, size_t size) {
    (void)user;
    CHECK(size >= FRAME_HEADER_BYTES && size <= BUFFER_BYTES);
    fuzz_read_bytes(datagram, size);
    memcpy(harness.last_header, datagram, FRAME_HEADER_BYTES);
    harness.transmit_count++;
}

static bool fill_random(void *user, uint8_t *bytes, size_t size) {
    (void)user;
    memset(bytes, 1, size);
    return true;
}

static bool on_deliver(void *user, const struct throng_device_message *message) {
    (void)user;
    fuzz_read_bytes(message->payload.data, message->payload.size);
    fuzz_read_bytes(message->sender.data, message->sender.size);
    fuzz_read_bytes(message->topic.data, message->topic.size);
    return message->payload.size % 2 == 0;
}

static void save_ticket(void *user, const uint8_t *ticket, size_t size) {
    (void)user;
    memcpy(harness.ticket, ticket, size);
}

static void read_profile(struct throng_device_bytes profile) {
    const char *relay;
    uint8_t name[8];
    for (unsigned i = 0; (relay = throng_device_relay(profile, i)) != NULL; i++)
        CHECK(strlen(relay) < profile.size);
    for (unsigned i = 0; throng_device_peer(profile, i, name); i++)
        CHECK(i < profile.size);
}

static void save_profile(void *user, const uint8_t *profile, size_t size) {
    (void)user;
    CHECK(throng_device_relay((struct throng_device_bytes){profile, size}, 0) != NULL);
    read_profile((struct throng_device_bytes){profile, size});
}

static void *copy_to_heap(const void *bytes, size_t length) {
    void *copy = malloc(MAX(length, 1U));
    return length > 0 ? memcpy(copy, bytes, length) : copy;
}

static void receive_datagram(const uint8_t *bytes, size_t length) {
    uint8_t *datagram = copy_to_heap(bytes, length);
    throng_device_receive(&harness.device, datagram, length);
    free(datagram);
}

/* Delivers `body` with a valid header: a response to the device's last frame, or the next record of its session. */
static void receive_framed(uint8_t kind, uint8_t flags, struct input body) {
    uint8_t frame[FRAME_HEADER_BYTES + 1200 + SUITE_TAG_BYTES] = {0};
    size_t length = MIN(body.length, 1200U);
    struct frame_header header = frame_read_header(harness.last_header);
    if (kind >= FRAME_FIRST_SEALED)
        header = (struct frame_header){.session = harness.session.id, .sequence = harness.sequence++};
    frame_write_header(frame, (struct frame_header){kind, flags, (uint16_t)length, header.session,
                                                    header.sequence | FRAME_FROM_RELAY});
    if (length > 0)
        memcpy(frame + FRAME_HEADER_BYTES, body.bytes, length);
    receive_datagram(frame, FRAME_HEADER_BYTES + length + (kind >= FRAME_FIRST_SEALED ? SUITE_TAG_BYTES : 0));
}

static enum throng_device_status poll_device(void) {
    uint32_t wait_ms;
    harness.transmit_count = 0;
    enum throng_device_status status = throng_device_poll(&harness.device, harness.now_ms, &wait_ms);
    CHECK(harness.transmit_count <= 8 && wait_ms <= 16000 && status != THRONG_DEVICE_MISUSE);
    return status;
}

static void run_action(struct input *input) {
    static const uint8_t payload[256];
    static const struct throng_device_message message = {.payload = {payload, sizeof payload}, .topic = {payload, 100}};
    static const struct throng_device_series series = {.index = 1};
    enum action action = input_read_byte(input) % ACTION_KIND_COUNT;
    if (action == RAW || action == PROFILE) {
        struct input chunk = input_read_chunk(input);
        uint8_t *copy = copy_to_heap(chunk.bytes, chunk.length);
        if (action == RAW)
            receive_datagram(copy, chunk.length);
        else
            read_profile((struct throng_device_bytes){copy, chunk.length});
        free(copy);
    } else if (action == UNSEALED || action == RECORD) {
        uint8_t kind = input_read_byte(input), flags = input_read_byte(input);
        receive_framed(action == UNSEALED ? kind % FRAME_FIRST_SEALED : kind | FRAME_FIRST_SEALED, flags,
                       input_read_chunk(input));
    } else if (action == KEEP) {
        throng_device_keep(&harness.device, &message, &series);
    } else if (action == SEND) {
        throng_device_send(&harness.device, &message);
    } else if (action == PUBLISH) {
        throng_device_publish(&harness.device, &message, &series, true);
    } else if (action == SUBSCRIBE) {
        throng_device_subscribe(&harness.device, message.topic);
    } else if (action == READ) {
        throng_device_read(&harness.device);
    } else if (action == WAIT) {
        harness.now_ms += 100U * input_read_byte(input);
    } else {
        if (action == SLEEP)
            throng_device_sleep(&harness.device);
        CHECK(throng_device_wake(&harness.device, &harness.config) == THRONG_DEVICE_OK);
    }
    poll_device();
    poll_device();
}

void fuzz_run_input(struct input input) {
    uint8_t bytes[BINARY_PROFILE_MAX];
    size_t length = binary_profile_format(&fuzz_alice, bytes);
    uint8_t *profile = copy_to_heap(bytes, length);
    memset(&harness, 0, sizeof harness);
    harness.now_ms = UINT32_MAX - 2000;
    harness.ticket = calloc(1, TICKET_BYTES);
    harness.config = (struct throng_device_config){.profile = {profile, length},
                                                   .ticket = {harness.ticket, TICKET_BYTES},
                                                   .session = &harness.session,
                                                   .buffer = malloc(BUFFER_BYTES),
                                                   .buffer_size = BUFFER_BYTES,
                                                   .receive_size = BUFFER_BYTES,
                                                   .renewal = malloc(RENEWAL_BYTES),
                                                   .renewal_size = RENEWAL_BYTES,
                                                   .relay = "relay:1",
                                                   .transmit = on_transmit,
                                                   .random = fill_random,
                                                   .deliver = on_deliver,
                                                   .save_ticket = save_ticket,
                                                   .save_profile = save_profile};
    CHECK(throng_device_wake(&harness.device, &harness.config) == THRONG_DEVICE_OK);
    while (input.length > 0)
        run_action(&input);
    /* After any input, the device must become idle once the relay stops responding. */
    for (unsigned waits = 0; poll_device() == THRONG_DEVICE_BUSY; waits++, harness.now_ms += 16000)
        CHECK(waits < 40);
    free(profile);
    free(harness.ticket);
    free(harness.config.buffer);
    free(harness.config.renewal);
}

/* Appends a WELCOME to the seed, with `prefix_bytes` before the sealed payload. `session` 0 makes it a refusal. */
static void seed_welcome(size_t prefix_bytes, uint32_t session) {
    uint8_t body[2 * FRAME_MAX_UNSEALED_BODY] = {0};
    struct welcome welcome = {.granted = session != 0,
                              .refusal = refusal_from_reason(WIRE__REASON__REVOKED),
                              .suite = suite_find_by_id(SUITE_CHACHA20POLY1305),
                              .limits = {60000, 5000, 4096, MESSAGE_MAX_PAYLOAD, 1200, 1 << 20, 0x7f},
                              .grant.session = session,
                              .ticket.length = 130};
    SEED(UNSEALED, FRAME_WELCOME, PROTOCOL_VERSION);
    seed_append_chunk(body, prefix_bytes + welcome_pack(&welcome, false, FRAME_MAX_UNSEALED_BODY, body + prefix_bytes) +
                                SUITE_TAG_BYTES);
}

static void seed_record(uint8_t kind, uint8_t flags, const uint8_t *plaintext, size_t length) {
    SEED(RECORD, kind, flags);
    seed_append_chunk(plaintext, length);
}

static void seed_renewed_profile(void) {
    struct profile renewed = fuzz_alice;
    renewed.credential.renewed_us = UINT64_MAX / 2;
    test_keys_sign(&fuzz_test_keys, &renewed);
    Wire__ProfilePart part = WIRE__PROFILE_PART__INIT;
    Wire__Control control = WIRE__CONTROL__INIT;
    ProtobufCBinaryData relay = make_bytes_field("other:1", 7);
    part.renewed_us = renewed.credential.renewed_us;
    part.last = true;
    part.relay_key = make_bytes_field(renewed.relay_key, KEY_BYTES);
    part.credential = make_bytes_field(renewed.signed_credential.bytes, renewed.signed_credential.length);
    part.n_relays = 1;
    part.relays = &relay;
    control.body_case = WIRE__CONTROL__BODY_PROFILE;
    control.profile = &part;
    uint8_t plaintext[1200];
    seed_record(FRAME_CONTROL, 0, plaintext, wire__control__pack(&control, plaintext));
}

void fuzz_write_seeds(void) {
    const uint8_t kept_record[KEPT_BYTES] = {[KEPT_INDEX_OFFSET + 3] = 1}, zeros[64] = {0};
    const uint8_t mail[MAIL_HEADER_BYTES + 6] = {
        [1] = 1, [MAIL_NAME_LENGTH_OFFSET] = 2, [MAIL_TOPIC_LENGTH_OFFSET + 1] = 2};
    SEED(KEEP);
    seed_welcome(KEY_BYTES, 1);
    seed_record(FRAME_CONTROL, 0, (const uint8_t[]){0x19, 1, 2, 3, 4, 5, 6, 7, 8}, 9);
    seed_renewed_profile();
    seed_record(FRAME_KEPT, KEPT_MAIL_PENDING, kept_record, sizeof kept_record);
    seed_record(FRAME_MAIL, 0, mail, sizeof mail);
    seed_record(FRAME_READING, 0, (const uint8_t[]){1, 1, 1, 4, 0}, READING_BYTES);
    seed_welcome(KEY_BYTES, 2);
    seed_record(FRAME_MESSAGE, MESSAGE_ACK_REQUESTED, zeros, 20);
    seed_finish();

    SEED(SEND);
    seed_welcome(KEY_BYTES, 1);
    SEED(SLEEP, READ, UNSEALED, FRAME_REJECT, 1);
    seed_append_chunk((const uint8_t[]){WIRE__REASON__UNKNOWN_SESSION}, 1);
    SEED(UNSEALED, FRAME_COOKIE, 1);
    seed_append_chunk(mail, FRAME_COOKIE_BYTES);
    seed_welcome(RESUMPTION_RANDOM_BYTES, 2);
    SEED(WAIT, 20, RESET, SEND);
    seed_welcome(RESUMPTION_RANDOM_BYTES, 0);
    seed_finish();

    SEED(SUBSCRIBE);
    seed_welcome(KEY_BYTES, 1);
    seed_record(FRAME_SUBSCRIBED, 0, (const uint8_t[]){1, 1, 1, 2, 0}, SUBSCRIBED_BYTES);
    SEED(SLEEP, PUBLISH);
    seed_record(FRAME_KEPT, 0, kept_record, sizeof kept_record);
    seed_finish();

    uint8_t profile[BINARY_PROFILE_MAX];
    SEED(PROFILE);
    seed_append_chunk(profile, binary_profile_format(&fuzz_alice, profile));
    seed_finish();
}

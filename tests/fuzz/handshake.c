/* Fuzzes HELLO and WELCOME, as raw frames and as the payload of a valid Noise message, which anyone can construct. */
#include "proto/handshake/handshake.h"

#include "fuzz/fuzz.h"
#include "proto/wire/arena.h"
#include "proto/wire/flow.h"

enum mode { RAW_HELLO, RAW_WELCOME, HELLO_PAYLOAD, WELCOME_PAYLOAD, INPUT_MODE_COUNT };

static const char prologue[] = "throng/1";

/* The state of both ends after a valid HELLO. */
static struct {
    struct noise client, relay;
    struct hello hello;
    size_t size;
    uint8_t frame[FRAME_MAX_UNSEALED_BYTES];
} fixture;

static void init_fixture(void) {
    if (fixture.size != 0)
        return;
    test_keys_seed(2);
    fixture.hello.credential = fuzz_alice.signed_credential;
    fixture.size = handshake_write_hello(&fixture.client, &fuzz_alice.key, fuzz_alice.relay_key, &fixture.hello, false,
                                         1, fixture.frame);
    CHECK(handshake_read_hello(&fixture.relay, &fuzz_test_keys.relay_key, 1, fixture.frame, fixture.size,
                               &fixture.hello));
}

static void read_hello(const uint8_t *frame, size_t size) {
    struct noise noise;
    struct hello hello;
    if (handshake_read_hello(&noise, &fuzz_test_keys.relay_key, 1, frame, size, &hello))
        CHECK(memcmp(noise.remote, fuzz_alice.key.public, KEY_BYTES) == 0 &&
              hello.credential.length <= CREDENTIAL_MAX_BYTES);
}

static bool read_welcome(const uint8_t *frame, size_t size) {
    struct noise noise = fixture.client;
    struct welcome welcome;
    if (!handshake_read_welcome(&noise, &fixture.hello, frame, size, &welcome))
        return false;
    if (welcome.granted)
        CHECK(welcome.suite->id != SUITE_NONE && welcome.grant.session != 0 &&
              welcome.limits.block_limit >= FLOW_MIN_BLOCK_LIMIT &&
              welcome.limits.block_limit <= welcome.suite->block_limit);
    else
        fuzz_check_text(welcome.refusal.text);
    return true;
}

void fuzz_run_input(struct input input) {
    init_fixture();
    enum mode mode = input_read_byte(&input) % INPUT_MODE_COUNT;
    uint8_t frame[FRAME_MAX_UNSEALED_BYTES] = {FRAME_HELLO, PROTOCOL_VERSION};
    size_t length = MIN(input.length, sizeof frame - HELLO_MIN_BYTES);
    struct noise noise = fixture.relay;
    if (mode == RAW_HELLO) {
        read_hello(input.bytes, input.length);
    } else if (mode == RAW_WELCOME) {
        read_welcome(input.bytes, input.length);
    } else if (mode == HELLO_PAYLOAD) {
        noise_init(&noise, NOISE_IK, true, prologue, strlen(prologue), &fuzz_alice.key, fuzz_alice.relay_key);
        read_hello(frame,
                   HELLO_EPHEMERAL_OFFSET + noise_write(&noise, input.bytes, length, frame + HELLO_EPHEMERAL_OFFSET));
    } else {
        length = noise_write(&noise, input.bytes, length, frame + FRAME_HEADER_BYTES);
        CHECK(read_welcome(frame, FRAME_HEADER_BYTES + length));
    }
}

static void seed_welcome(struct welcome welcome) {
    struct noise relay = fixture.relay, client = fixture.client;
    uint8_t frame[WELCOME_MAX_BYTES], payload[WELCOME_MAX_BYTES];
    size_t size = handshake_write_welcome(&relay, fixture.frame, false, &welcome, frame), length;
    SEED(RAW_WELCOME);
    seed_append_bytes(frame, size);
    seed_finish();
    CHECK(noise_read(&client, frame + FRAME_HEADER_BYTES, size - FRAME_HEADER_BYTES, payload, &length));
    SEED(WELCOME_PAYLOAD);
    seed_append_bytes(payload, length);
    seed_finish();
}

void fuzz_write_seeds(void) {
    init_fixture();
    SEED(RAW_HELLO);
    seed_append_bytes(fixture.frame, fixture.size);
    seed_finish();

    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.credential = make_bytes_field(fuzz_alice.signed_credential.bytes, fuzz_alice.signed_credential.length);
    hello.suite = hello.port = 2;
    hello.gateway = hello.any_port = true;
    uint8_t payload[FRAME_MAX_UNSEALED_BODY];
    SEED(HELLO_PAYLOAD);
    seed_append_bytes(payload, wire__hello__pack(&hello, payload));
    seed_finish();

    seed_welcome((struct welcome){.refusal = refusal_from_reason(WIRE__REASON__BUSY)});
    for (unsigned id = 1; id < SUITE_ID_END; id++)
        seed_welcome((struct welcome){.granted = true,
                                      .suite = suite_find_by_id(id),
                                      .limits = {60000, 20000, 1 << 20, MESSAGE_MAX_PAYLOAD, 1200, 1 << 20, 0},
                                      .grant.session = 1});
}

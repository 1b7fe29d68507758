/* Fuzzes the relay's handling of tickets and sleepers. Requests are raw, or are sealed with a valid ticket secret or
 * ticket key. Clients also resume and sleep normally between the script's other operations. */
#include "proto/handshake/resumption.h"

#include <sodium.h>

#include "common/clock.h"
#include "fuzz/script.h"
#include "proto/wire/arena.h"
#include "server/identity/tickets.h"

enum mode { RAW_REQUEST, ANY_HELLO, ANY_CREDENTIAL, RESUME, OTHER_NODES_KEYS, INPUT_MODE_COUNT };
enum { AS_SLEEPER = 8, OVER_UDP = 16 };

static struct tickets tickets;

static struct ticket issue_ticket(const struct sim_client *client, const struct signed_credential *credential) {
    struct ticket ticket;
    tickets_issue(&tickets, credential, client->profile.relay_key, clock_wall_us(), &ticket);
    return ticket;
}

/* Sends a resumption HELLO whose length and body are mutated by `mutations`. */
static void send_mutated_hello(struct sim_client *client, const struct ticket *ticket, struct input mutations) {
    uint8_t frame[FRAME_MAX_UNSEALED_BYTES] = {0};
    size_t size = resumption_write_hello(ticket, &(struct hello){0}, 1, frame);
    size = MIN(size + input_read_byte(&mutations) - 128, sizeof frame);
    for (size_t offset = FRAME_HEADER_BYTES; offset < size; offset++)
        frame[offset] ^= input_read_byte(&mutations);
    size = MAX(size, (size_t)FRAME_HEADER_BYTES);
    store_be16(frame + 2, (uint16_t)(size - FRAME_HEADER_BYTES));
    sim_transmit(client, frame, size);
}

/* Sends a correctly sealed resumption HELLO whose payload is the arbitrary `hello`. */
static void send_sealed_hello(struct sim_client *client, const struct ticket *ticket, struct input hello) {
    static const uint8_t nonce[12];
    uint8_t frame[FRAME_MAX_UNSEALED_BYTES], key[KEY_BYTES], text[14 + RESUMPTION_RANDOM_BYTES] = "throng/1 hello";
    size_t offset = RESUMPTION_TICKET_OFFSET + ticket->length, length = MIN(hello.length, sizeof frame - offset - 16);
    resumption_write_hello(ticket, &(struct hello){0}, 1, frame);
    memcpy(text + 14, frame + RESUMPTION_RANDOM_OFFSET, RESUMPTION_RANDOM_BYTES);
    crypto_auth_hmacsha256(key, text, sizeof text, ticket->secret);
    crypto_aead_chacha20poly1305_ietf_encrypt(frame + offset, NULL, hello.bytes, length,
                                              frame + RESUMPTION_RANDOM_OFFSET, offset - RESUMPTION_RANDOM_OFFSET, NULL,
                                              nonce, key);
    store_be16(frame + 2, (uint16_t)(offset + length + 16 - FRAME_HEADER_BYTES));
    sim_transmit(client, frame, offset + length + 16);
}

static struct signed_credential make_credential(struct input body) {
    static const uint8_t signature[crypto_sign_BYTES];
    struct signed_credential credential;
    Wire__SignedCredential wire = WIRE__SIGNED_CREDENTIAL__INIT;
    wire.body = make_bytes_field(body.bytes, MIN(body.length, (size_t)CREDENTIAL_MAX_BYTES - 110));
    wire.authority = make_bytes_field(sim.config.authorities.keys[0], KEY_BYTES);
    wire.signature = make_bytes_field(signature, sizeof signature);
    credential.length = wire__signed_credential__pack(&wire, credential.bytes);
    return credential;
}

static void inject_request(struct sim_client *client, uint8_t argument, struct input chunk) {
    if (sim.config.tickets == NULL) {
        tickets_init(&tickets);
        tickets_set_enabled(&tickets, true, NULL, clock_wall_us());
        sim.config.tickets = &tickets;
    }
    enum mode mode = argument % AS_SLEEPER % INPUT_MODE_COUNT;
    struct signed_credential credential =
        mode == ANY_CREDENTIAL ? make_credential(chunk) : client->profile.signed_credential;
    struct ticket ticket = issue_ticket(client, &credential);
    struct ticket_keys keys;
    engine_flush(sim.engine);
    if (mode == RAW_REQUEST) {
        send_mutated_hello(client, &ticket, chunk);
    } else if (mode == ANY_HELLO) {
        send_sealed_hello(client, &ticket, chunk);
    } else if (mode != OTHER_NODES_KEYS) {
        uint32_t features = FEATURE_TICKETS | (argument & AS_SLEEPER ? FEATURE_SLEEPER : 0);
        sim_connect_client(
            client, (struct endpoint_options){.ticket = &ticket, .features = features, .udp = argument & OVER_UDP});
        sim_wait_for_handshakes();
    } else if (ticket_keys_unpack(chunk.bytes, chunk.length, &keys)) {
        tickets_merge(&tickets, &keys, clock_wall_us());
        CHECK(tickets.keys.count > 0 && !ticket_keys_merge(&tickets.keys, &keys, clock_wall_us()));
    }
}

void fuzz_run_input(struct input input) {
    sim.config.tickets = NULL;
    script_run(input, inject_request);
}

void fuzz_write_seeds(void) {
    uint8_t chunks[INPUT_MODE_COUNT][FRAME_MAX_UNSEALED_BODY] = {[RAW_REQUEST] = {128}}, authority[KEY_BYTES];
    const size_t lengths[INPUT_MODE_COUNT] = {
        [RAW_REQUEST] = 200,
        [ANY_HELLO] = hello_pack(&(struct hello){.suite = 3, .port = 2, .features = 0x7f}, 0, chunks[ANY_HELLO]),
        [ANY_CREDENTIAL] = credential_copy_body(&fuzz_alice.signed_credential, authority, chunks[ANY_CREDENTIAL]),
        [OTHER_NODES_KEYS] = 8 + TICKET_CHAIN_BYTES};
    for (unsigned variant = 0; variant < 4 * INPUT_MODE_COUNT; variant++) {
        unsigned mode = variant / 4;
        script_seed_start(SUITE_SCHEME2 | CONNECT_UDP);
        SEED(OP_BYTES, 0, (uint8_t)(mode | variant % 4 * AS_SLEEPER));
        seed_append_chunk(chunks[mode], lengths[mode]);
        SEED(OP_ADVANCE, 0, 80, OP_ADVANCE, 0, 30, OP_ROAM, 0, 0);
        script_seed_finish();
    }
}

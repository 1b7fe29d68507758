#include <jansson.h>
#include <sodium.h>
#include <unistd.h>

#include "common/testing.h"
#include "proto/handshake/handshake.h"
#include "proto/tests/test_keys.h"

struct bytes {
    size_t length;
    uint8_t data[512];
};

static struct bytes read_hex_field(const json_t *object, const char *name) {
    struct bytes bytes;
    const char *hex = json_string_value(json_object_get(object, name));
    assert_non_null(hex);
    assert_int_equal(sodium_hex2bin(bytes.data, sizeof bytes.data, hex, strlen(hex), NULL, &bytes.length, NULL), 0);
    return bytes;
}

static struct keypair read_key_field(const json_t *object, const char *name) {
    struct keypair pair;
    memcpy(pair.secret, read_hex_field(object, name).data, KEY_BYTES);
    keypair_derive_public(KEY_CLIENT, &pair);
    return pair;
}

static struct noise init_noise_side(const json_t *vector, bool initiator) {
    struct noise noise;
    struct bytes prologue = read_hex_field(vector, initiator ? "init_prologue" : "resp_prologue");
    struct bytes remote = read_hex_field(vector, "init_remote_static");
    struct keypair key = read_key_field(vector, initiator ? "init_static" : "resp_static");
    noise_init(&noise, NOISE_IK, initiator, prologue.data, prologue.length, &key, initiator ? remote.data : NULL);
    noise.ephemeral = read_key_field(vector, initiator ? "init_ephemeral" : "resp_ephemeral");
    noise.has_ephemeral = true;
    return noise;
}

static void check_vector(const json_t *vector) {
    struct noise sides[2] = {init_noise_side(vector, true), init_noise_side(vector, false)};
    const json_t *messages = json_object_get(vector, "messages");
    assert_true(json_array_size(messages) >= 4);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        struct bytes payload = read_hex_field(json_array_get(messages, i), "payload"), received;
        struct bytes ciphertext = read_hex_field(json_array_get(messages, i), "ciphertext");
        if (i < 2) {
            assert_int_equal(noise_write(&sides[i], payload.data, payload.length, received.data), ciphertext.length);
            assert_memory_equal(received.data, ciphertext.data, ciphertext.length);
            assert_true(noise_read(&sides[1 - i], ciphertext.data, ciphertext.length, received.data, &received.length));
            assert_int_equal(received.length, payload.length);
            assert_memory_equal(received.data, payload.data, payload.length);
            continue;
        }
        uint8_t keys[2][KEY_BYTES], nonce[12] = {[4] = (uint8_t)(i / 2 - 1)};
        noise_split(&sides[i % 2], keys[0], keys[1]);
        crypto_aead_chacha20poly1305_ietf_encrypt(received.data, NULL, payload.data, payload.length, NULL, 0, NULL,
                                                  nonce, keys[i % 2]);
        assert_memory_equal(received.data, ciphertext.data, ciphertext.length);
    }
    if (json_object_get(vector, "handshake_hash") != NULL)
        assert_memory_equal(sides[0].hash, read_hex_field(vector, "handshake_hash").data, KEY_BYTES);
}

static void test_noise_ik_matches_published_vectors(void **state) {
    (void)state;
    const char *path = "../shared/vectors/noise-ik.json";
    if (access(path, R_OK) != 0)
        skip();
    json_t *file = json_load_file(path, 0, NULL), *vectors = json_object_get(file, "vectors");
    assert_true(json_array_size(vectors) > 0);
    for (size_t i = 0; i < json_array_size(vectors); i++)
        check_vector(json_array_get(vectors, i));
    json_decref(file);
}

static struct test_keys test_keys;
static struct profile alice;

/* A handshake whose HELLO the relay has read but not yet responded to. */
struct exchange {
    struct noise client, relay;
    struct hello sent_hello, received_hello;
    size_t size;
    uint8_t frame[FRAME_MAX_UNSEALED_BYTES];
};

static void exchange_hello(struct exchange *exchange, const struct profile *profile, struct hello hello) {
    exchange->sent_hello = hello;
    exchange->sent_hello.credential = profile->signed_credential;
    exchange->size = handshake_write_hello(&exchange->client, &profile->key, profile->relay_key, &exchange->sent_hello,
                                           true, 5, exchange->frame);
    assert_true(handshake_read_hello(&exchange->relay, &test_keys.relay_key, 1, exchange->frame, exchange->size,
                                     &exchange->received_hello));
}

static struct welcome make_grant(enum suite_id suite) {
    struct welcome welcome = {.granted = true,
                              .suite = suite_find_by_id(suite),
                              .limits = {60000, 20000, 1 << 30, MESSAGE_MAX_PAYLOAD, 1200, 1 << 20},
                              .grant.session = 9};
    randombytes_buf(welcome.grant.key, sizeof welcome.grant.key);
    return welcome;
}

/* Writes and reads the WELCOME `sent`, checking that corrupt and duplicate copies are rejected. Returns what the client
 * decoded. */
static struct welcome exchange_welcome(struct exchange *exchange, struct welcome sent) {
    struct welcome received;
    uint8_t frame[WELCOME_MAX_BYTES];
    size_t size = handshake_write_welcome(&exchange->relay, exchange->frame, false, &sent, frame);
    assert_in_range(size, FRAME_HEADER_BYTES, exchange->size);
    for (size_t offset = FRAME_HEADER_BYTES; offset < size; offset += 7) {
        frame[offset] ^= 1;
        assert_false(handshake_read_welcome(&exchange->client, &exchange->sent_hello, frame, size, &received));
        frame[offset] ^= 1;
    }
    assert_true(handshake_read_welcome(&exchange->client, &exchange->sent_hello, frame, size, &received));
    assert_false(handshake_read_welcome(&exchange->client, &exchange->sent_hello, frame, size, &sent));
    return received;
}

static void test_welcome_is_accepted_once_and_only_if_intact(void **state) {
    (void)state;
    for (enum suite_id suite = 1; suite < SUITE_ID_END; suite++) {
        struct exchange exchange = {0};
        exchange_hello(&exchange, &alice, (struct hello){.suite = suite, .port = 22});
        assert_int_equal(exchange.received_hello.port, 22);
        assert_memory_equal(exchange.relay.remote, alice.key.public, KEY_BYTES);
        struct welcome sent = make_grant(suite), received = exchange_welcome(&exchange, sent);
        assert_true(received.granted && received.suite == sent.suite);
        assert_int_equal(received.limits.block_limit, sent.suite->block_limit);
        assert_memory_equal(received.grant.key, sent.grant.key, sent.suite->key_bytes);
    }
}

static void test_client_rejects_grant_weaker_than_requested(void **state) {
    (void)state;
    struct exchange exchange = {0};
    exchange_hello(&exchange, &alice, (struct hello){0});
    assert_false(exchange_welcome(&exchange, make_grant(SUITE_NONE)).granted);
    exchange_hello(&exchange, &alice, (struct hello){.suite = SUITE_SCHEME2});
    assert_false(exchange_welcome(&exchange, make_grant(SUITE_PHELIX)).granted);
    exchange_hello(&exchange, &alice, (struct hello){.rekeyed_session = 9});
    assert_false(exchange_welcome(&exchange, make_grant(SUITE_SCHEME2)).granted);
}

static void test_hello_is_rejected_if_modified_truncated_or_misaddressed(void **state) {
    (void)state;
    struct exchange exchange = {0};
    exchange_hello(&exchange, &alice, (struct hello){0});
    for (size_t offset = HELLO_EPHEMERAL_OFFSET; offset < exchange.size; offset += 5) {
        exchange.frame[offset] ^= 1;
        assert_false(handshake_read_hello(&exchange.relay, &test_keys.relay_key, 1, exchange.frame, exchange.size,
                                          &exchange.received_hello));
        exchange.frame[offset] ^= 1;
        assert_false(handshake_read_hello(&exchange.relay, &test_keys.relay_key, 1, exchange.frame, offset,
                                          &exchange.received_hello));
    }
    struct keypair keys[2] = {alice.key, test_keys.relay_key};
    assert_false(
        handshake_read_hello(&exchange.relay, keys, 1, exchange.frame, exchange.size, &exchange.received_hello));
    assert_true(
        handshake_read_hello(&exchange.relay, keys, 2, exchange.frame, exchange.size, &exchange.received_hello));
    store_be32(exchange.frame + 4, 1);
    assert_false(
        handshake_read_hello(&exchange.relay, keys, 2, exchange.frame, exchange.size, &exchange.received_hello));
}

static void test_largest_hello_is_under_1100_bytes(void **state) {
    (void)state;
    struct profile largest = alice;
    memset(largest.credential.name, 'n', NAME_MAX_LENGTH);
    memset(largest.credential.group, 'g', NAME_MAX_LENGTH);
    largest.credential.issued_us = UINT64_MAX;
    largest.credential.sessions = UINT32_MAX;
    largest.credential.send_to_count = CREDENTIAL_MAX_SEND_TO;
    test_keys_sign(&test_keys, &largest);
    struct exchange exchange = {0};
    exchange_hello(
        &exchange, &largest,
        (struct hello){.suite = 1, .port = UINT32_MAX, .rekeyed_session = 1, .any_port = true, .gateway = true});
    assert_in_range(exchange.size, 900, 1099);
    assert_int_equal(exchange.received_hello.credential.length, largest.signed_credential.length);
}

int main(void) {
    test_keys_seed(1);
    test_keys_init(&test_keys);
    test_keys_enroll(&test_keys, "alice", &alice);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_noise_ik_matches_published_vectors),
        cmocka_unit_test(test_welcome_is_accepted_once_and_only_if_intact),
        cmocka_unit_test(test_client_rejects_grant_weaker_than_requested),
        cmocka_unit_test(test_hello_is_rejected_if_modified_truncated_or_misaddressed),
        cmocka_unit_test(test_largest_hello_is_under_1100_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

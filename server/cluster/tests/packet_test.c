#include <sodium.h>

#include "common/prng.h"
#include "common/testing.h"
#include "server/cluster/transport/packet.h"

enum { BUFFER_BYTES = 2 * PACKET_MAX_DATA };

static const struct node_id sender = {{1}}, receiver = {{2}}, other_node = {{3}};
static uint8_t data[PACKET_MAX_DATA], sealed[BUFFER_BYTES], copy[BUFFER_BYTES];

static struct packet_keys make_keys(unsigned suite) {
    return (struct packet_keys){kernel_get_usable(0), suite_find_by_id(suite), {7}};
}

static size_t seal_packet(const struct packet_keys *keys, size_t length) {
    const struct packet packet = {sender, 11, 12, 13, 14, 15, 16, PACKET_GOODBYE, 17, data, length};
    packet_seal(keys, &receiver, &packet, sealed);
    return packet_get_size(keys->suite, length);
}

static bool open_packet_copy(const struct packet_keys *keys, const struct node_id *self, size_t size,
                             struct packet *packet) {
    return packet_open(keys, self, memcpy(copy, sealed, size), size, packet);
}

static void test_packet_of_any_length_round_trips_under_both_suites(void **state) {
    (void)state;
    struct prng prng = {1};
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)prng_next(&prng);
    const size_t boundary_lengths[] = {0, 1, 511, 512, 513, PACKET_MAX_DATA};
    const struct packet_keys receiver_keys = make_keys(SUITE_SCHEME2);
    for (size_t i = 0; i < 100; i++) {
        const struct packet_keys keys = make_keys(i % 2 ? SUITE_SCHEME2 : SUITE_CHACHA20POLY1305);
        size_t length = i / 2 < sizeof boundary_lengths / sizeof *boundary_lengths
                            ? boundary_lengths[i / 2]
                            : prng_next_below(&prng, PACKET_MAX_DATA);
        struct packet packet;
        assert_true(open_packet_copy(&receiver_keys, &receiver, seal_packet(&keys, length), &packet));
        assert_int_equal(packet.length, length);
        assert_memory_equal(packet.data, data, length);
        assert_memory_equal(&packet.from, &sender, sizeof sender);
        assert_true(packet.from_nonce == 11 && packet.to_nonce == 12 && packet.sequence == 13 && packet.offset == 14 &&
                    packet.ack_offset == 15 && packet.revocation_digest == 16 && packet.flags == PACKET_GOODBYE &&
                    packet.store_id == 17);
    }
}

static void test_modified_truncated_or_misaddressed_packet_is_rejected(void **state) {
    (void)state;
    struct packet_keys keys = make_keys(SUITE_SCHEME2);
    struct packet packet;
    size_t size = seal_packet(&keys, 1100);
    for (size_t offset = 0; offset < size; offset++) {
        sealed[offset] ^= (uint8_t)(1 << offset % 8);
        assert_false(open_packet_copy(&keys, &receiver, size, &packet));
        sealed[offset] ^= (uint8_t)(1 << offset % 8);
        assert_false(open_packet_copy(&keys, &receiver, offset, &packet));
    }
    assert_true(open_packet_copy(&keys, &receiver, size, &packet));
    assert_false(open_packet_copy(&keys, &other_node, size, &packet));
    assert_false(open_packet_copy(&keys, &sender, size, &packet));
    keys.secret[31] ^= 1;
    assert_false(open_packet_copy(&keys, &receiver, size, &packet));
}

static void test_packet_sealed_with_suite_none_is_rejected(void **state) {
    (void)state;
    const struct packet_keys keys = make_keys(SUITE_NONE);
    struct packet packet;
    assert_false(open_packet_copy(&keys, &receiver, seal_packet(&keys, 100), &packet));
}

int main(void) {
    if (sodium_init() < 0)
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_packet_of_any_length_round_trips_under_both_suites),
        cmocka_unit_test(test_modified_truncated_or_misaddressed_packet_is_rejected),
        cmocka_unit_test(test_packet_sealed_with_suite_none_is_rejected),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

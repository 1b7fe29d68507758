/* Tests fair sharing, slow links and timeouts, with one server and two clients joined by a simulated relay and
 * clock. */
#include <stdio.h>
#include <stdlib.h>

#include "common/list.h"
#include "common/testing.h"
#include "proto/tests/test_keys.h"
#include "proto/tunnel/tunnel.h"

enum { WEB, HEAVY_USER, LIGHT_USER, PEER_COUNT, PORT = 80, STEP_MS = 10, MODEM_BYTES_PER_S = 1250 };

struct packet {
    struct list link;
    struct address from;
    uint64_t due_ms;
    size_t length;
    uint8_t bytes[];
};

static struct test_peer {
    struct profile profile;
    struct tunnel_mux *mux;
    struct address address;
    struct list incoming;
    uint64_t bytes_per_s; /* downlink bandwidth; 0 is unlimited */
    uint64_t link_idle_us, max_queueing_ms;
    bool drops_packets, stalled, floods;
    size_t opened_count, closed_count, received_bytes;
    enum stream_close_reason last_close_reason;
    char last_text[ERROR_TEXT_MAX];
    struct stream *stream; /* most recently opened */
} peers[PEER_COUNT];

static uint64_t now_ms, delay_ms;

static bool transmit_packet(void *user, struct address to, const uint8_t *bytes, size_t length) {
    struct test_peer *peer = peers;
    while (peer->address.name != to.name)
        peer++;
    if (peer->drops_packets)
        return true;
    struct packet *packet = malloc(sizeof *packet + length);
    peer->link_idle_us =
        MAX(peer->link_idle_us, now_ms * 1000) + (peer->bytes_per_s > 0 ? length * 1000000 / peer->bytes_per_s : 0);
    peer->max_queueing_ms = MAX(peer->max_queueing_ms, peer->link_idle_us / 1000 - now_ms);
    *packet = (struct packet){
        .from = ((struct test_peer *)user)->address, .due_ms = peer->link_idle_us / 1000 + delay_ms, length};
    memcpy(packet->bytes, bytes, length);
    list_init(&packet->link);
    list_append(&peer->incoming, &packet->link);
    return true;
}

static void write_if_flooding(struct stream *stream) {
    static const uint8_t zeros[65536];
    const struct test_peer *peer = stream_get_mux_user(stream);
    while (peer->floods && stream_write(stream, zeros, sizeof zeros) == sizeof zeros)
        continue;
}

static void on_open(struct stream *stream) {
    struct test_peer *peer = stream_get_mux_user(stream);
    peer->opened_count++;
    peer->stream = stream;
    write_if_flooding(stream);
}

static void on_request(void *user, struct stream *stream) {
    (void)user;
    stream_accept(stream);
    on_open(stream);
}

static void on_rejected(void *user, struct address from, const char *text) {
    (void)user, (void)from, (void)text;
}

static size_t on_data(struct stream *stream, const uint8_t *bytes, size_t length) {
    (void)bytes;
    struct test_peer *peer = stream_get_mux_user(stream);
    peer->received_bytes += peer->stalled ? 0 : length;
    return peer->stalled ? 0 : length;
}

static void on_eof(struct stream *stream) {}

static void on_close(struct stream *stream, enum stream_close_reason reason, const char *text) {
    struct test_peer *peer = stream_get_mux_user(stream);
    peer->closed_count++;
    peer->last_close_reason = reason;
    snprintf(peer->last_text, sizeof peer->last_text, "%s", text);
}

static void advance_time(uint64_t ms) {
    for (uint64_t until_ms = now_ms + ms; now_ms < until_ms; now_ms += STEP_MS) {
        for (struct test_peer *peer = peers; peer < peers + PEER_COUNT; peer++) {
            tunnel_mux_set_time(peer->mux, now_ms);
            while (!list_is_empty(&peer->incoming) &&
                   CONTAINER_OF(peer->incoming.next, struct packet, link)->due_ms <= now_ms) {
                struct packet *packet = CONTAINER_OF(list_pop_front(&peer->incoming), struct packet, link);
                tunnel_mux_receive(peer->mux, packet->from, packet->bytes, packet->length);
                free(packet);
            }
            tunnel_mux_flush(peer->mux);
        }
    }
}

static void bring_link_up(struct test_peer *peer, uint32_t max_queue) {
    struct limits limits = {
        .key_lifetime_ms = 12 * 3600 * 1000, .keepalive_ms = 100, .block_limit = 1 << 30, .max_queue = max_queue};
    tunnel_mux_on_link_up(peer->mux, PORT, suite_get_default(), &limits);
}

static void open_streams(struct test_peer *peer, size_t count) {
    while (count-- > 0)
        assert_non_null(tunnel_mux_open_stream(peer->mux, "web", PORT, NULL, &(struct error){0}));
}

static void restart_mux(struct test_peer *peer) {
    static const struct tunnel_mux_handlers handlers = {transmit_packet, on_request, on_rejected,       on_open,
                                                        on_data,         on_eof,     write_if_flooding, on_close};
    tunnel_mux_free(peer->mux);
    peer->mux = tunnel_mux_new(kernel_get_usable(0), &peer->profile, &handlers, peer);
    tunnel_mux_set_time(peer->mux, now_ms);
    bring_link_up(peer, 16 << 20);
}

static int set_up(void **state) {
    (void)state;
    static const char *const names[PEER_COUNT] = {"web", "greedy", "modest"};
    struct test_keys keys;
    test_keys_seed(1);
    test_keys_init(&keys);
    now_ms = 1000;
    delay_ms = 0;
    for (size_t i = 0; i < PEER_COUNT; i++) {
        peers[i] = (struct test_peer){.address = {name_hash(NAME_DEFAULT_GROUP, names[i]), PORT}};
        test_keys_enroll(&keys, names[i], &peers[i].profile);
        list_init(&peers[i].incoming);
        restart_mux(&peers[i]);
    }
    return tunnel_mux_allow_peer(peers[WEB].mux, "greedy") && tunnel_mux_allow_peer(peers[WEB].mux, "modest") ? 0 : -1;
}

static int tear_down(void **state) {
    (void)state;
    for (struct test_peer *peer = peers; peer < peers + PEER_COUNT; peer++) {
        tunnel_mux_free(peer->mux);
        while (!list_is_empty(&peer->incoming))
            free(CONTAINER_OF(list_pop_front(&peer->incoming), struct packet, link));
    }
    return 0;
}

static void test_stream_limit_evicts_heaviest_peer_until_equal(void **state) {
    (void)state;
    open_streams(&peers[HEAVY_USER], TUNNEL_MUX_MAX_STREAMS);
    advance_time(1000);
    assert_int_equal(peers[HEAVY_USER].opened_count, TUNNEL_MUX_MAX_STREAMS);
    open_streams(&peers[LIGHT_USER], 10);
    advance_time(1000);
    assert_int_equal(peers[LIGHT_USER].opened_count, 10);
    assert_int_equal(peers[HEAVY_USER].closed_count, 10);

    open_streams(&peers[HEAVY_USER], 10);
    advance_time(1000);
    assert_int_equal(peers[HEAVY_USER].opened_count, TUNNEL_MUX_MAX_STREAMS);
    assert_int_equal(peers[LIGHT_USER].closed_count, 0);

    open_streams(&peers[LIGHT_USER], TUNNEL_MUX_MAX_STREAMS - 10);
    advance_time(1000);
    assert_int_equal(peers[LIGHT_USER].opened_count, TUNNEL_MUX_MAX_STREAMS / 2);
}

static void test_tunnel_limit_evicts_heaviest_peer(void **state) {
    (void)state;
    bring_link_up(&peers[WEB], 128 * 1024); /* capacity for four tunnels */
    for (size_t i = 0; i < 6; i++) {
        restart_mux(&peers[HEAVY_USER]); /* Discards its tunnels without notifying the peer. */
        peers[HEAVY_USER].address.port = (uint32_t)i;
        open_streams(&peers[HEAVY_USER], 1);
        advance_time(50);
    }
    assert_int_equal(peers[WEB].opened_count, 4);
    open_streams(&peers[LIGHT_USER], 1);
    advance_time(50);
    assert_int_equal(peers[LIGHT_USER].opened_count, 1);
    assert_int_equal(peers[WEB].closed_count, 1);
    assert_non_null(strstr(peers[WEB].last_text, "greedy lost a tunnel"));
}

static void test_stalled_streams_leave_credit_for_other_peers(void **state) {
    (void)state;
    delay_ms = 20;
    peers[HEAVY_USER].floods = true;
    for (size_t i = 0; i < 40; i++) { /* Each stream grows its window, then stops with the credit unused. */
        peers[HEAVY_USER].floods = true;
        open_streams(&peers[HEAVY_USER], 1);
        advance_time(400);
        peers[HEAVY_USER].floods = false;
        stream_shutdown(peers[HEAVY_USER].stream);
    }
    advance_time(200);
    peers[WEB].received_bytes = 0;
    peers[LIGHT_USER].floods = true;
    open_streams(&peers[LIGHT_USER], 1);
    advance_time(1000);
    assert_true(peers[WEB].received_bytes > 5 << 20);
}

static void test_stream_opens_with_20_second_rtt(void **state) {
    (void)state;
    delay_ms = 10000;
    open_streams(&peers[LIGHT_USER], 1);
    advance_time(120000);
    assert_int_equal(peers[LIGHT_USER].opened_count, 1);
    assert_int_equal(peers[LIGHT_USER].closed_count, 0);
}

static void test_download_saturates_slow_link_without_bufferbloat(void **state) {
    (void)state;
    delay_ms = 300;
    peers[LIGHT_USER].bytes_per_s = MODEM_BYTES_PER_S;
    peers[WEB].floods = true;
    open_streams(&peers[LIGHT_USER], 1);
    advance_time(600000);
    assert_int_equal(peers[LIGHT_USER].closed_count, 0);
    assert_true(peers[LIGHT_USER].received_bytes > 600 * MODEM_BYTES_PER_S * 8 / 10);
    assert_true(peers[LIGHT_USER].max_queueing_ms < 20000);
}

static void test_unresponsive_peer_times_out(void **state) {
    (void)state;
    open_streams(&peers[HEAVY_USER], 1);
    advance_time(100);
    peers[WEB].drops_packets = true;
    open_streams(&peers[LIGHT_USER], 1);
    advance_time(60000);
    assert_non_null(strstr(peers[LIGHT_USER].last_text, "did not answer"));
    assert_non_null(strstr(peers[WEB].last_text, "timed out"));
}

static void test_failed_connect_shortens_stream_open_timeout(void **state) {
    (void)state;
    tunnel_mux_on_link_down(peers[LIGHT_USER].mux, "connection lost");
    tunnel_mux_on_link_down(peers[HEAVY_USER].mux, "connection lost");
    open_streams(&peers[LIGHT_USER], 1);
    open_streams(&peers[HEAVY_USER], 1);
    tunnel_mux_on_link_down(peers[HEAVY_USER].mux, "connection refused");
    advance_time(30000);
    assert_non_null(strstr(peers[HEAVY_USER].last_text, "no link"));
    bring_link_up(&peers[LIGHT_USER], 16 << 20);
    advance_time(100);
    assert_int_equal(peers[LIGHT_USER].opened_count, 1);
}

/* Has the server write 6 bytes and reset the stream while the client is not reading. */
static void reset_with_unconsumed_data(void) {
    open_streams(&peers[LIGHT_USER], 1);
    advance_time(100);
    peers[LIGHT_USER].stalled = true;
    assert_int_equal(stream_write(peers[WEB].stream, (const uint8_t *)"answer", 6), 6);
    stream_reset(peers[WEB].stream, "enough");
}

static void test_data_before_reset_is_delivered_to_slow_reader(void **state) {
    (void)state;
    reset_with_unconsumed_data();
    advance_time(20000);
    assert_int_equal(peers[LIGHT_USER].closed_count, 0);
    peers[LIGHT_USER].stalled = false;
    stream_resume(peers[LIGHT_USER].stream);
    advance_time(STEP_MS);
    assert_int_equal(peers[LIGHT_USER].received_bytes, 6);
    assert_int_equal(peers[LIGHT_USER].last_close_reason, STREAM_RESET);
    assert_non_null(strstr(peers[LIGHT_USER].last_text, "enough"));
}

static void test_blocked_writer_gets_reset_after_short_drain_timeout(void **state) {
    (void)state;
    reset_with_unconsumed_data();
    advance_time(100);
    assert_int_equal(stream_get_write_space(peers[LIGHT_USER].stream), 0);
    advance_time(4000);
    assert_int_equal(peers[LIGHT_USER].last_close_reason, STREAM_RESET);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_stream_limit_evicts_heaviest_peer_until_equal),
        TEST(test_tunnel_limit_evicts_heaviest_peer),
        TEST(test_stalled_streams_leave_credit_for_other_peers),
        TEST(test_stream_opens_with_20_second_rtt),
        TEST(test_download_saturates_slow_link_without_bufferbloat),
        TEST(test_unresponsive_peer_times_out),
        TEST(test_failed_connect_shortens_stream_open_timeout),
        TEST(test_data_before_reset_is_delivered_to_slow_reader),
        TEST(test_blocked_writer_gets_reset_after_short_drain_timeout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

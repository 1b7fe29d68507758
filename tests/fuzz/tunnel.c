/* Fuzzes both ends of a tunnel. The script operates their streams and injects arbitrary frames and packets from either
 * end. */
#include <stdlib.h>

#include "fuzz/fuzz.h"
#include "proto/tunnel/internal.h"

enum { MAX_STEPS = 200, MAX_STREAMS = 4, MAX_PACKETS = 64, PORT = 22 };

/* A step is an operation, a byte that selects the peer and stream, an argument and, for the first three operations, a
 * chunk. */
enum script_op {
    OP_FRAME,   /* a correctly sealed stream frame */
    OP_CONTROL, /* a correctly sealed control frame */
    OP_PACKET,  /* raw; an odd argument inserts the tunnel id */
    OP_ADVANCE,
    OP_OPEN,
    OP_WRITE,
    OP_SHUTDOWN,
    OP_RESET,
    OP_SET_READ_LIMIT,
    OP_RECONNECT,
    OP_NOTICE,
    OP_COUNT
};

static struct test_peer {
    struct tunnel_mux *mux;
    struct address address;
    struct stream *streams[MAX_STREAMS];
    size_t read_limit, packet_count;
    struct {
        uint8_t *bytes;
        size_t length;
    } packets[MAX_PACKETS]; /* in flight to the other peer */
} peers[2];

static const struct limits limits = {.key_lifetime_ms = 8000, .block_limit = 4096, .max_queue = 1 << 20};
static uint64_t now_ms;

static struct stream **find_stream_slot(struct test_peer *peer, const struct stream *stream) {
    for (size_t i = 0; i < MAX_STREAMS; i++)
        if (peer->streams[i] == stream)
            return &peer->streams[i];
    return NULL;
}

static bool transmit_packet(void *user, struct address to, const uint8_t *bytes, size_t length) {
    struct test_peer *peer = user;
    (void)to;
    if (peer->packet_count == MAX_PACKETS)
        return false;
    uint8_t *copy = malloc(length + 1);
    CHECK(copy != NULL);
    peer->packets[peer->packet_count].bytes = memcpy(copy, bytes, length);
    peer->packets[peer->packet_count++].length = length;
    return true;
}

static void on_request(void *user, struct stream *stream) {
    struct stream **slot = find_stream_slot(user, NULL);
    if (slot == NULL)
        stream_reset(stream, "no room");
    else
        stream_accept(*slot = stream);
}

static void on_rejected(void *user, struct address from, const char *text) {
    (void)user, (void)from;
    fuzz_check_text(text);
}

static void check_peer_name(struct stream *stream) {
    fuzz_check_text(stream_get_peer_name(stream));
}

static size_t on_data(struct stream *stream, const uint8_t *bytes, size_t length) {
    const struct test_peer *peer = stream_get_mux_user(stream);
    fuzz_read_bytes(bytes + length - (length > 0), length > 0);
    return MIN(length, peer->read_limit);
}

static void on_close(struct stream *stream, enum stream_close_reason reason, const char *text) {
    struct stream **slot = find_stream_slot(stream_get_mux_user(stream), stream);
    (void)reason;
    fuzz_check_text(text);
    if (slot != NULL)
        *slot = NULL;
}

/* Empties the packet queue of `from`, passing the packets to the other peer if `deliver` is set. */
static void flush_packets(struct test_peer *from, bool deliver) {
    for (size_t i = 0; i < from->packet_count; i++) {
        if (deliver)
            tunnel_mux_receive(peers[from == peers].mux, from->address, from->packets[i].bytes,
                               from->packets[i].length);
        free(from->packets[i].bytes);
    }
    from->packet_count = 0;
}

static void advance_time(uint64_t ms) {
    now_ms += ms;
    for (size_t i = 0; i < 4; i++) {
        tunnel_mux_set_time(peers[i % 2].mux, now_ms);
        tunnel_mux_flush(peers[i % 2].mux);
        flush_packets(&peers[i % 2], true);
    }
}

static void inject_input(struct test_peer *peer, enum script_op operation, uint8_t argument, struct input chunk) {
    struct list *tunnels = &peer->mux->tunnels;
    struct tunnel *tunnel = list_is_empty(tunnels) ? NULL : CONTAINER_OF(tunnels->next, struct tunnel, mux_node);
    size_t length = MIN(chunk.length, (size_t)PACKET_MAX_PLAINTEXT);
    if (operation == OP_PACKET) {
        if (transmit_packet(peer, peer->address, chunk.bytes, length) && argument % 2 && tunnel != NULL && length >= 8)
            store_be32(peer->packets[peer->packet_count - 1].bytes + 4, tunnel->id);
        return;
    }
    if (tunnel == NULL || tunnel->state != TUNNEL_ESTABLISHED || tunnel->failed || length < FRAME_HEADER_BYTES)
        return;
    struct frame_header header = frame_read_header(chunk.bytes);
    header.length = (uint16_t)(length - FRAME_HEADER_BYTES);
    if (operation == OP_FRAME)
        packets_queue_frame(tunnel, header, chunk.bytes + FRAME_HEADER_BYTES);
    else
        packets_queue_control(tunnel, header.kind, header.sequence, chunk.bytes + FRAME_HEADER_BYTES, header.length);
}

static void apply_stream_operation(struct test_peer *peer, struct stream **slot, enum script_op operation,
                                   uint8_t argument) {
    static const uint8_t zeros[UINT8_MAX * UINT8_MAX];
    if (*slot == NULL) {
        if (operation == OP_OPEN)
            *slot = tunnel_mux_open_stream(peer->mux, peer == peers ? "bob" : "alice", PORT, NULL, &(struct error){0});
    } else if (operation == OP_WRITE) {
        CHECK(stream_write(*slot, zeros, (size_t)argument * argument) <= (size_t)argument * argument);
    } else if (operation == OP_SHUTDOWN) {
        stream_shutdown(*slot);
    } else if (operation == OP_RESET) {
        stream_reset(*slot, "enough");
    } else if (operation == OP_SET_READ_LIMIT) {
        peer->read_limit = argument == UINT8_MAX ? SIZE_MAX : argument;
        stream_resume(*slot);
    }
}

static void run_step(struct input *script) {
    enum script_op operation = input_read_byte(script) % OP_COUNT;
    uint8_t selector = input_read_byte(script), argument = input_read_byte(script);
    struct test_peer *peer = &peers[selector % 2];
    if (operation <= OP_PACKET) {
        inject_input(peer, operation, argument, input_read_chunk(script));
    } else if (operation == OP_ADVANCE) {
        advance_time((uint64_t)argument * argument);
    } else if (operation == OP_RECONNECT) {
        tunnel_mux_on_link_down(peer->mux, "connection lost");
        tunnel_mux_on_link_up(peer->mux, PORT, suite_find_by_id(argument % 2 ? SUITE_SCHEME2 : SUITE_CHACHA20POLY1305),
                              &limits);
    } else if (operation == OP_NOTICE) {
        tunnel_mux_handle_notice(peer->mux, peers[peer == peers].address, argument);
    } else {
        apply_stream_operation(peer, &peer->streams[selector / 2 % MAX_STREAMS], operation, argument);
    }
}

void fuzz_run_input(struct input input) {
    static const struct tunnel_mux_handlers handlers = {
        transmit_packet, on_request, on_rejected, check_peer_name, on_data, check_peer_name, check_peer_name, on_close};
    const struct profile *profiles[] = {&fuzz_alice, &fuzz_bob};
    now_ms = 1000;
    for (size_t i = 0; i < 2; i++) {
        peers[i] = (struct test_peer){.mux = tunnel_mux_new(kernel_get_usable(0), profiles[i], &handlers, &peers[i]),
                                      .address = {name_hash(NAME_DEFAULT_GROUP, profiles[i]->credential.name), PORT},
                                      .read_limit = SIZE_MAX};
        CHECK(peers[i].mux != NULL && tunnel_mux_allow_peer(peers[i].mux, profiles[1 - i]->credential.name));
        tunnel_mux_set_time(peers[i].mux, now_ms);
        tunnel_mux_on_link_up(peers[i].mux, PORT, suite_find_by_id(SUITE_SCHEME2), &limits);
    }
    for (unsigned steps = 0; steps < MAX_STEPS && input.length > 0; steps++)
        run_step(&input);
    advance_time(1);
    for (struct test_peer *peer = peers; peer < peers + 2; peer++) {
        tunnel_mux_close(peer->mux, "end of input");
        tunnel_mux_flush(peer->mux);
        for (size_t i = 0; i < MAX_STREAMS; i++)
            CHECK(peer->streams[i] == NULL);
        flush_packets(peer, false);
        tunnel_mux_free(peer->mux);
    }
}

void fuzz_write_seeds(void) {
    for (unsigned i = 0; i < 2 * (TUNNEL_RESET + 1) * (OP_PACKET + 1); i++) {
        uint8_t kind = (uint8_t)(i / 2 % (TUNNEL_RESET + 1)), frame[FRAME_HEADER_BYTES + 8] = {0};
        if (kind > TUNNEL_SWITCH && kind < TUNNEL_OPEN)
            continue;
        frame_write_header(frame, (struct frame_header){kind, 1, 8, 1, i % 2 ? PACKET_FROM_RESPONDER : 0});
        SEED(OP_OPEN, 0, 0, OP_ADVANCE, 0, 1, OP_ADVANCE, 0, 1, (uint8_t)(i / 2 / (TUNNEL_RESET + 1)), i % 2, 1);
        seed_append_chunk(frame, sizeof frame);
        SEED(OP_SET_READ_LIMIT, 1, 9, OP_WRITE, 0, 200, OP_WRITE, 1, 200, OP_ADVANCE, 0, 70, OP_SET_READ_LIMIT, 1, 255);
        SEED(OP_SHUTDOWN, 0, 0, OP_SHUTDOWN, 1, 0, OP_ADVANCE, 0, 1, OP_ADVANCE, 0, 1);
        seed_finish();
    }
}

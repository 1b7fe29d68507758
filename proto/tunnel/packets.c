/* Packet allocation, framing and queueing. */
#include <stdlib.h>

#include "proto/tunnel/internal.h"

enum {
    MAX_FREE_PACKETS = 3 * TUNNEL_MUX_BATCH_SIZE,
    /* Output queue lengths at which these packet kinds are dropped. An unauthorized peer can trigger only aborts. */
    MAX_ABORT_BACKLOG = 512,
    MAX_HANDSHAKE_BACKLOG = 1024,
    /* The send buffer plus every stream's control frames. Exceeded only by a peer that sends requests without
     * reading. */
    MAX_PENDING_BYTES = TUNNEL_SEND_BUFFER_BYTES + TUNNEL_MUX_MAX_STREAMS * (8 * FRAME_HEADER_BYTES + STREAM_MAX_TEXT),
    MIN_USEFUL_SPACE = 256,
};

static struct packet *packet_new(struct tunnel_mux *mux, struct address to) {
    struct packet *packet;
    if (mux->free_packet_count > 0) {
        mux->free_packet_count--;
        packet = CONTAINER_OF(mux->free_packets.previous, struct packet, link); /* LIFO, for cache locality */
        list_remove(&packet->link);
    } else if ((packet = malloc(sizeof *packet)) == NULL) {
        return NULL;
    }
    list_init(&packet->link);
    packet->to = to;
    packet->length = 0;
    return packet;
}

void packets_release_first(struct tunnel_mux *mux, struct list *packets) {
    struct packet *packet = CONTAINER_OF(list_pop_front(packets), struct packet, link);
    if (mux->free_packet_count == MAX_FREE_PACKETS) {
        free(packet);
        return;
    }
    list_append(&mux->free_packets, &packet->link);
    mux->free_packet_count++;
}

void packets_release(struct tunnel_mux *mux, struct list *packets) {
    while (!list_is_empty(packets))
        packets_release_first(mux, packets);
}

static void enqueue_output(struct tunnel_mux *mux, struct packet *packet) {
    list_append(&mux->output, &packet->link);
    mux->output_count++;
}

static size_t write_frame(uint8_t *destination, struct frame_header header, const uint8_t *body) {
    frame_write_header(destination, header);
    if (body != NULL)
        memcpy(destination + FRAME_HEADER_BYTES, body, header.length);
    return FRAME_HEADER_BYTES + header.length;
}

static void append_frame(struct packet *packet, struct frame_header header, const uint8_t *body) {
    packet->length += write_frame(packet->bytes + FRAME_HEADER_BYTES + packet->length, header, body);
}

void packets_queue_unsealed(struct tunnel_mux *mux, struct address to, struct frame_header header,
                            const uint8_t *body) {
    size_t max_backlog = header.kind == PACKET_ABORT ? MAX_ABORT_BACKLOG : MAX_HANDSHAKE_BACKLOG;
    struct packet *packet = mux->is_link_up && mux->output_count < max_backlog ? packet_new(mux, to) : NULL;
    if (packet == NULL)
        return; /* The peer's timeout handles the loss. */
    packet->length = write_frame(packet->bytes, header, body);
    enqueue_output(mux, packet);
}

struct suite_job packets_queue_record(struct tunnel *tunnel, enum packet_kind kind, struct packet *packet) {
    uint64_t sequence = flow_alloc_sequence(&tunnel->out.flow, packet->length) | tunnel_get_direction_bit(tunnel);
    frame_write_header(packet->bytes, (struct frame_header){(uint8_t)kind, tunnel->out.key_epoch,
                                                            (uint16_t)packet->length, tunnel->id, sequence});
    packet->length = suite_get_record_bytes(tunnel->suite, packet->length);
    tunnel->last_sent_ms = tunnel->mux->now_ms;
    enqueue_output(tunnel->mux, packet);
    return (struct suite_job){
        .key = tunnel->out.key, .record = packet->bytes, .plaintext = packet->bytes + FRAME_HEADER_BYTES};
}

void packets_queue_control(struct tunnel *tunnel, enum tunnel_frame kind, uint64_t number, const uint8_t *body,
                           size_t length) {
    struct packet *packet = packet_new(tunnel->mux, tunnel->peer);
    if (packet == NULL) {
        tunnel_fail_out_of_memory(tunnel);
        return;
    }
    append_frame(packet, (struct frame_header){(uint8_t)kind, 0, (uint16_t)length, 0, number}, body);
    struct suite_job job = packets_queue_record(tunnel, PACKET_CONTROL, packet);
    suite_seal(tunnel->mux->kernel, tunnel->suite, &job, 1);
}

static struct packet *get_last_pending(const struct tunnel *tunnel) {
    return list_is_empty(&tunnel->pending) ? NULL : CONTAINER_OF(tunnel->pending.previous, struct packet, link);
}

size_t packets_get_frame_space(const struct tunnel *tunnel) {
    const struct packet *last = get_last_pending(tunnel);
    bool has_space = last != NULL && last->length + MIN_USEFUL_SPACE <= PACKET_MAX_PLAINTEXT;
    return PACKET_MAX_PLAINTEXT - FRAME_HEADER_BYTES - (has_space ? last->length : 0);
}

bool packets_queue_frame(struct tunnel *tunnel, struct frame_header header, const uint8_t *body) {
    size_t size = FRAME_HEADER_BYTES + header.length;
    if (tunnel->failed)
        return false;
    if (tunnel->pending_bytes + size > MAX_PENDING_BYTES)
        return tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN,
                           "was disconnected: it is not reading, and the send queue is full");
    struct packet *packet = get_last_pending(tunnel);
    if (list_is_empty(&tunnel->pending) || packet->length + size > PACKET_MAX_PLAINTEXT) {
        packet = packet_new(tunnel->mux, tunnel->peer);
        if (packet == NULL)
            return tunnel_fail_out_of_memory(tunnel);
        list_append(&tunnel->pending, &packet->link);
    }
    append_frame(packet, header, body);
    tunnel->pending_bytes += size;
    tunnel_schedule(tunnel);
    return true;
}

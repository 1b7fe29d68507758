/* The receive path: packets from the relay, and the frames in their records. */
#include "proto/tunnel/internal.h"

static const struct {
    enum stream_close_reason close_reason;
    const char *text;
} aborts[ABORT_END] = {
    [ABORT_NONE] = {STREAM_BROKEN, "ended the tunnel for a reason that this version does not know"},
    [ABORT_CLOSED] = {STREAM_OFFLINE, "has closed the tunnel and is going offline"},
    [ABORT_UNKNOWN_TUNNEL] = {STREAM_BROKEN, "has lost the tunnel: it restarted, or lost its link to the relay"},
    [ABORT_NOT_SERVING] = {STREAM_REFUSED, "refused the tunnel: it is online, but exposes nothing at that port"},
    [ABORT_NOT_ALLOWED] = {STREAM_REFUSED, "refused the tunnel: our name is not allowed there; add it with --allow"},
    [ABORT_UNTRUSTED] = {STREAM_UNTRUSTED, "refused the tunnel: it does not trust our credential; its profile must "
                                           "list the authority that signed ours"},
    [ABORT_FULL] =
        {STREAM_REFUSED,
         "refused the tunnel: it is at its tunnel limit; try again later, or raise the relay's limits.queue"},
    [ABORT_BROKEN] = {STREAM_BROKEN, "ended the tunnel: frames were lost, late or corrupted in transit"},
    [ABORT_BAD_VERSION] = {STREAM_REFUSED,
                           "refused the tunnel: it uses another protocol version; upgrade the older end"},
};

/* Consecutive DATA frames of one stream, made contiguous so that the application can forward them in one write. */
struct coalesced_data {
    struct stream *stream;
    uint8_t *bytes;
    size_t length;
};

static void flush_coalesced(struct coalesced_data *coalesced) {
    if (coalesced->stream != NULL)
        stream_deliver(coalesced->stream, coalesced->bytes, coalesced->length);
    coalesced->stream = NULL;
}

static void handle_data(struct tunnel *tunnel, struct frame_header header, uint8_t *body,
                        struct coalesced_data *coalesced) {
    if (coalesced->stream != NULL && (coalesced->stream->tunnel != tunnel || coalesced->stream->id != header.session))
        flush_coalesced(coalesced); /* before the lookup, since the handler may reset this frame's stream */
    struct stream *stream = stream_find(tunnel, header.session);
    if (stream == NULL || !stream_validate_data(stream, header))
        return;
    if (coalesced->stream == NULL) {
        *coalesced = (struct coalesced_data){stream, body, header.length};
        return;
    }
    memmove(coalesced->bytes + coalesced->length, body, header.length);
    coalesced->length += header.length;
}

static void handle_control(struct tunnel *tunnel, struct frame_header header, const uint8_t *body) {
    if (header.kind == TUNNEL_CREDIT)
        tunnel->credit += (uint32_t)header.sequence;
    else if (header.kind == TUNNEL_RETURN &&
             !window_reclaim_credit(&tunnel->window, &tunnel->usage->tunnel_credit, header.sequence))
        tunnel_fail_protocol(tunnel);
    else if (header.kind == TUNNEL_RENEW)
        keys_handle_rekey_request(tunnel);
    else if (header.kind == TUNNEL_NOISE)
        keys_handle_noise(tunnel, body, header.length);
    else if (header.kind == TUNNEL_SWITCH)
        keys_handle_switch(tunnel);
}

static void handle_frames(struct tunnel *tunnel, enum packet_kind kind, uint8_t *cursor, size_t remaining,
                          struct coalesced_data *coalesced) {
    while (remaining > 0 && !tunnel->failed) {
        if (remaining < FRAME_HEADER_BYTES || frame_read_header(cursor).length > remaining - FRAME_HEADER_BYTES) {
            tunnel_fail_protocol(tunnel);
            return;
        }
        struct frame_header header = frame_read_header(cursor);
        uint8_t *body = cursor + FRAME_HEADER_BYTES;
        if (kind == PACKET_CONTROL) {
            handle_control(tunnel, header, body);
        } else if (header.kind == TUNNEL_DATA) {
            handle_data(tunnel, header, body, coalesced);
        } else {
            flush_coalesced(coalesced);
            stream_handle_frame(tunnel, header, body);
        }
        cursor = body + header.length;
        remaining -= FRAME_HEADER_BYTES + header.length;
    }
}

/* Checks a record's tag result, key epoch, sequence and credit, and counts it. Fails the tunnel and returns false on
 * error. */
static bool accept_record(struct tunnel *tunnel, struct frame_header header, bool valid) {
    if (!valid)
        return tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN,
                           "was disconnected: a frame was corrupted or forged in transit");
    if (header.flags != tunnel->in.key_epoch ||
        !flow_accept_in_order(&tunnel->in.flow, header.sequence & ~PACKET_FROM_RESPONDER, header.length))
        return tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN,
                           "was disconnected: frames were lost or duplicated in transit");
    if (tunnel->in.flow.blocks_used > tunnel->suite->block_limit)
        return tunnel_fail_protocol(tunnel);
    if (header.kind == PACKET_STREAMS) {
        if (!window_spend(&tunnel->window, (size_t)header.length + PACKET_OVERHEAD))
            return tunnel_fail_protocol(tunnel);
        tunnel->window.consumed += (uint32_t)header.length + PACKET_OVERHEAD; /* It has left the relay's queue. */
    }
    tunnel->last_received_ms = tunnel->mux->now_ms;
    tunnel_schedule(tunnel);
    return true;
}

void receive_batch(struct tunnel_mux *mux) {
    struct incoming_batch *batch = &mux->incoming;
    if (batch->count == 0)
        return;
    suite_open(mux->kernel, batch->suite, batch->jobs, batch->count);
    struct coalesced_data coalesced = {0};
    for (size_t i = 0; i < batch->count; i++) {
        struct tunnel *tunnel = batch->tunnels[i];
        uint8_t *record = batch->jobs[i].record;
        struct frame_header header = frame_read_header(record);
        if (!tunnel->failed && accept_record(tunnel, header, batch->jobs[i].valid) && header.kind <= PACKET_STREAMS)
            handle_frames(tunnel, header.kind, record + FRAME_HEADER_BYTES, header.length, &coalesced);
    }
    flush_coalesced(&coalesced);
    batch->count = batch->used_bytes = 0;
}

/* Copies a sealed record into the incoming batch. */
static void enqueue_record(struct tunnel *tunnel, struct frame_header header, const uint8_t *bytes, size_t length) {
    struct incoming_batch *batch = &tunnel->mux->incoming;
    /* A record under the next key must wait for TUNNEL_SWITCH, which may be in the batch. */
    if (batch->count == TUNNEL_MUX_BATCH_SIZE || batch->suite != tunnel->suite || header.flags != tunnel->in.key_epoch)
        receive_batch(tunnel->mux);
    if (tunnel->state != TUNNEL_ESTABLISHED || header.length > PACKET_MAX_PLAINTEXT ||
        length != suite_get_record_bytes(tunnel->suite, header.length)) {
        receive_batch(tunnel->mux);
        accept_record(tunnel, header, false);
        return;
    }
    uint8_t *record = memcpy(batch->bytes + batch->used_bytes, bytes, length);
    batch->suite = tunnel->suite;
    batch->used_bytes += length;
    batch->tunnels[batch->count] = tunnel;
    batch->jobs[batch->count++] = (struct suite_job){.key = tunnel->in.key, .record = record};
}

static void send_abort(struct tunnel_mux *mux, struct address to, struct frame_header request,
                       enum abort_reason reason) {
    uint64_t direction = ~request.sequence & PACKET_FROM_RESPONDER;
    packets_queue_unsealed(mux, to, (struct frame_header){PACKET_ABORT, (uint8_t)reason, 0, request.session, direction},
                           NULL);
}

static void reject_hello(struct tunnel_mux *mux, struct address from, struct frame_header hello,
                         enum abort_reason reason, const char *text) {
    send_abort(mux, from, hello, reason);
    mux->handlers->on_rejected(mux->user, from, text);
}

/* Handles a tunnel request. `from` is asserted only by the relay: checking it avoids handshakes with unauthorized
 * peers, and the credential must then confirm it. */
static void handle_hello(struct tunnel_mux *mux, struct address from, struct frame_header hello, const uint8_t *body) {
    const struct allowed_peer *allowed = NULL;
    for (size_t i = 0; i < mux->allowed_count && allowed == NULL; i++)
        if (mux->allowed[i].hash == from.name)
            allowed = &mux->allowed[i];
    struct tunnel *tunnel = NULL;
    if (mux->allowed_count == 0 || mux->closed)
        send_abort(mux, from, hello, ABORT_NOT_SERVING);
    else if (allowed == NULL)
        reject_hello(mux, from, hello, ABORT_NOT_ALLOWED, "its name is not among those that are allowed");
    else if (hello.flags != TUNNEL_VERSION)
        reject_hello(mux, from, hello, ABORT_BAD_VERSION, "it uses another protocol version; upgrade the older end");
    else if ((tunnel = tunnel_new(mux, from, hello.session, false)) == NULL)
        reject_hello(mux, from, hello, ABORT_FULL, "the tunnel limit is reached; raise the relay's limits.queue");
    if (tunnel == NULL)
        return;
    memcpy(tunnel->name, allowed->name, sizeof tunnel->name);
    keys_handle_noise(tunnel, body, hello.length);
}

static void handle_unsealed_packet(struct tunnel *tunnel, struct frame_header header, const uint8_t *body) {
    receive_batch(tunnel->mux);
    if (header.kind == PACKET_ABORT) {
        size_t reason = header.flags < ABORT_END ? header.flags : ABORT_NONE;
        tunnel_fail(tunnel, aborts[reason].close_reason, ABORT_NONE, "%s", aborts[reason].text);
    } else if (header.kind == PACKET_HANDSHAKE && tunnel->state == TUNNEL_HANDSHAKING && !tunnel->failed) {
        keys_handle_noise(tunnel, body, header.length);
    }
}

void tunnel_mux_receive(struct tunnel_mux *mux, struct address from, const uint8_t *bytes, size_t length) {
    if (length < FRAME_HEADER_BYTES || !mux->is_link_up)
        return;
    struct frame_header header = frame_read_header(bytes);
    bool sealed = header.kind >= PACKET_CONTROL, from_responder = (header.sequence & PACKET_FROM_RESPONDER) != 0;
    if (!sealed && header.length != length - FRAME_HEADER_BYTES)
        return;
    struct tunnel *tunnel = tunnel_find(mux, from, header.session, from_responder);
    if (tunnel != NULL && sealed) {
        enqueue_record(tunnel, header, bytes, length);
    } else if (tunnel != NULL) {
        handle_unsealed_packet(tunnel, header, bytes + FRAME_HEADER_BYTES);
    } else if (header.kind == PACKET_HELLO && !from_responder) {
        handle_hello(mux, from, header, bytes + FRAME_HEADER_BYTES);
    } else if (header.kind != PACKET_ABORT && header.session != mux->last_unknown_id) {
        mux->last_unknown_id = header.session; /* Send one abort for a whole window of records. */
        send_abort(mux, from, header, ABORT_UNKNOWN_TUNNEL);
    }
}

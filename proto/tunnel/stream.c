/* Streams: the application's operations, and the handling of the peer's stream frames. */
#include <stdlib.h>

#include "proto/tunnel/internal.h"

enum {
    MIN_CHUNK_BYTES = 4096,
    MAX_CHUNK_BYTES = 65536,
    /* Drain timeouts for data received before a reset, measured from the last byte consumed. An application blocked on
     * writing may never read, so its timeout is shorter. */
    DRAIN_TIMEOUT_MS = 30000,
    BLOCKED_WRITER_DRAIN_TIMEOUT_MS = 3000,
};

struct chunk {
    struct list link;
    size_t start, end, capacity;
    uint8_t bytes[];
};

static struct tunnel_mux *get_mux(const struct stream *stream) {
    return stream->tunnel->mux;
}

static struct window_share *get_window_share(const struct stream *stream) {
    return &stream->tunnel->usage->stream_credit;
}

static void send_empty_frame(struct stream *stream, enum tunnel_frame kind, uint64_t number) {
    packets_queue_frame(stream->tunnel, (struct frame_header){(uint8_t)kind, 0, 0, stream->id, number}, NULL);
}

static void send_reset(struct tunnel *tunnel, uint32_t id, const char *text) {
    packets_queue_frame(tunnel, (struct frame_header){TUNNEL_RESET, 0, (uint16_t)strnlen(text, STREAM_MAX_TEXT), id, 0},
                        (const uint8_t *)text);
}

static void attach_stream(struct stream *stream, struct tunnel *tunnel, uint32_t id) {
    stream->tunnel = tunnel;
    stream->id = tunnel->last_stream_id = id;
    tunnel->last_active_ms = tunnel->mux->now_ms;
    list_append(&tunnel->streams, &stream->sibling);
    hash_table_insert(&tunnel->mux->streams_by_id, &stream->by_id, tunnel->id, id);
    if (tunnel->initiator)
        send_empty_frame(stream, TUNNEL_OPEN, 0);
}

static struct stream *stream_new(struct tunnel *tunnel, uint32_t id) {
    struct tunnel_mux *mux = tunnel->mux;
    struct stream *stream = mux->stream_count < mux->max_streams ? malloc(sizeof *stream) : NULL;
    if (stream == NULL)
        return NULL;
    *stream = (struct stream){.state = tunnel->initiator ? STREAM_OPENING : STREAM_REQUESTED,
                              .credit = STREAM_INITIAL_CREDIT,
                              .window = window_open(&mux->stream_pool)};
    struct list *lists[] = {&stream->sibling, &stream->blocked_node, &stream->scheduled_node, &stream->draining_node,
                            &stream->receive_buffer};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    mux->stream_count++;
    tunnel->usage->counts[PEER_STREAMS]++;
    attach_stream(stream, tunnel, id);
    return stream;
}

void stream_free(struct stream *stream) {
    struct tunnel_mux *mux = get_mux(stream);
    while (!list_is_empty(&stream->receive_buffer))
        free(CONTAINER_OF(list_pop_front(&stream->receive_buffer), struct chunk, link));
    list_remove(&stream->sibling);
    hash_table_remove(&get_mux(stream)->streams_by_id, &stream->by_id);
    list_remove(&stream->blocked_node);
    list_remove(&stream->scheduled_node);
    list_remove(&stream->draining_node);
    window_close(&stream->window, get_window_share(stream));
    mux->stream_count--;
    stream->tunnel->usage->counts[PEER_STREAMS]--;
    free(stream->reset_text);
    free(stream);
}

static void close_stream(struct stream *stream, enum stream_close_reason reason, const char *text) {
    if (stream->state == STREAM_ABORTED) {
        reason = STREAM_RESET;
        text = "the stream was reset at this end";
    } else if (stream->reset_text != NULL) {
        reason = STREAM_RESET;
        text = stream->reset_text;
    }
    stream->state = STREAM_ABORTED; /* so that stream calls from the handler have no effect */
    get_mux(stream)->handlers->on_close(stream, reason, text);
    stream_free(stream);
}

struct stream *stream_find(struct tunnel *tunnel, uint32_t id) {
    HASH_TABLE_FOR_EACH (node, &tunnel->mux->streams_by_id, tunnel->id, id) {
        struct stream *stream = CONTAINER_OF(node, struct stream, by_id);
        if (stream->id == id && stream->tunnel == tunnel)
            return stream->state == STREAM_ABORTED || stream->reset_text != NULL ? NULL : stream;
    }
    return NULL;
}

struct stream *tunnel_mux_open_stream(struct tunnel_mux *mux, const char *name, uint32_t port, void *user,
                                      struct error *error) {
    if (mux->closed) {
        *error = mux->close_error;
        return NULL;
    }
    struct tunnel *tunnel = tunnel_get_or_create(mux, name, port, error);
    if (tunnel == NULL)
        return NULL;
    struct stream *stream = stream_new(tunnel, tunnel->last_stream_id + 1);
    if (stream == NULL)
        error_format(error, "cannot open another stream: %zu are open; close some first", mux->stream_count);
    else
        stream->user = user;
    return stream;
}

/* A stream that was never accepted has carried no data. If its tunnel was merely stale, as after the peer's restart, it
 * is safe to retry once in a new tunnel. */
void stream_on_tunnel_failed(struct stream *stream) {
    struct tunnel *old = stream->tunnel, *next = NULL;
    struct error error;
    if (stream->state == STREAM_OPENING && !stream->retried && old->state == TUNNEL_ESTABLISHED &&
        old->close_reason != STREAM_UNTRUSTED && !old->mux->closed)
        next = tunnel_get_or_create(old->mux, old->name, old->peer.port, &error);
    if (next == NULL) {
        close_stream(stream, old->close_reason, old->error.text);
        return;
    }
    stream->retried = true;
    hash_table_remove(&get_mux(stream)->streams_by_id, &stream->by_id);
    attach_stream(stream, next, next->last_stream_id + 1);
}

void stream_set_user(struct stream *stream, void *user) {
    stream->user = user;
}

void *stream_get_user(const struct stream *stream) {
    return stream->user;
}

void *stream_get_mux_user(const struct stream *stream) {
    return get_mux(stream)->user;
}

const char *stream_get_peer_name(const struct stream *stream) {
    return stream->tunnel->name;
}

/* Queues a write-blocked `stream` for on_writable, if it is open and has credit. */
static void schedule_writable(struct stream *stream) {
    if (stream->write_blocked && stream->credit > 0 && stream->state == STREAM_OPEN) {
        list_append(&stream->tunnel->blocked_streams, &stream->blocked_node);
        tunnel_schedule(stream->tunnel);
    }
}

void stream_accept(struct stream *stream) {
    if (stream->state != STREAM_REQUESTED)
        return;
    stream->state = STREAM_OPEN;
    send_empty_frame(stream, TUNNEL_ACCEPT, 0);
    schedule_writable(stream);
}

static void mark_write_blocked(struct stream *stream) {
    stream->write_blocked = true;
    schedule_writable(stream);
}

size_t stream_get_write_space(struct stream *stream) {
    const struct tunnel *tunnel = stream->tunnel;
    if (stream->end_sent || tunnel->failed)
        return 0;
    size_t write_space =
        MIN(stream->credit, TUNNEL_SEND_BUFFER_BYTES - MIN(tunnel->pending_bytes, (size_t)TUNNEL_SEND_BUFFER_BYTES));
    if (write_space > 0 && stream->state == STREAM_OPEN)
        return write_space;
    mark_write_blocked(stream);
    return 0;
}

size_t stream_write(struct stream *stream, const uint8_t *bytes, size_t length) {
    size_t write_space = stream_get_write_space(stream), written = MIN(length, write_space);
    for (size_t offset = 0, chunk_length; offset < written; offset += chunk_length) {
        chunk_length = MIN(written - offset, packets_get_frame_space(stream->tunnel));
        packets_queue_frame(
            stream->tunnel,
            (struct frame_header){TUNNEL_DATA, 0, (uint16_t)chunk_length, stream->id, stream->sent_bytes + offset},
            bytes + offset);
    }
    stream->sent_bytes += written;
    stream->credit -= written;
    stream->recently_used = true;
    if (written < length)
        mark_write_blocked(stream);
    return written;
}

/* Wakes writers only while at least half the send buffer is free, so that they alternate in large writes. */
void streams_notify_writable(struct tunnel *tunnel) {
    while (!list_is_empty(&tunnel->blocked_streams) && tunnel->pending_bytes <= TUNNEL_SEND_BUFFER_BYTES / 2 &&
           !tunnel->failed) {
        struct stream *stream = CONTAINER_OF(list_pop_front(&tunnel->blocked_streams), struct stream, blocked_node);
        if (stream->state != STREAM_OPEN || stream->end_sent || stream->credit == 0)
            continue;
        stream->write_blocked = false;
        tunnel->mux->handlers->on_writable(stream);
    }
}

void stream_shutdown(struct stream *stream) {
    if (stream->state != STREAM_OPEN || stream->end_sent)
        return;
    stream->end_sent = true;
    send_empty_frame(stream, TUNNEL_END, stream->sent_bytes);
}

void stream_resume(struct stream *stream) {
    list_append(&get_mux(stream)->scheduled_streams, &stream->scheduled_node);
}

void stream_reset(struct stream *stream, const char *text) {
    if (stream->state == STREAM_ABORTED)
        return;
    stream->state = STREAM_ABORTED;
    send_reset(stream->tunnel, stream->id, text);
    list_append(&get_mux(stream)->scheduled_streams, &stream->scheduled_node);
}

void stream_return_idle_credit(struct stream *stream) {
    if (!stream->recently_used && stream->credit > STREAM_INITIAL_CREDIT) {
        send_empty_frame(stream, TUNNEL_RETURN, stream->credit - STREAM_INITIAL_CREDIT);
        stream->credit = STREAM_INITIAL_CREDIT;
    }
    stream->recently_used = false;
}

/* Calls on_data and grants the peer credit if due. Returns the number of bytes consumed. */
static size_t deliver_to_application(struct stream *stream, const uint8_t *bytes, size_t length) {
    struct tunnel_mux *mux = get_mux(stream);
    size_t consumed = mux->handlers->on_data(stream, bytes, length);
    consumed = MIN(consumed, length);
    stream->window.consumed += (uint32_t)consumed;
    if (consumed > 0)
        stream->last_consumed_ms = mux->now_ms;
    if (window_is_grant_due(&stream->window) && !stream->end_received && stream->reset_text == NULL)
        send_empty_frame(stream, TUNNEL_CREDIT, window_grant(&stream->window, get_window_share(stream), UINT64_MAX));
    return consumed;
}

/* Appends `bytes` to the receive buffer. Fails the tunnel if allocation fails. */
static void buffer_data(struct stream *stream, const uint8_t *bytes, size_t length) {
    while (length > 0) {
        struct chunk *last = CONTAINER_OF(stream->receive_buffer.previous, struct chunk, link);
        if (list_is_empty(&stream->receive_buffer) || last->end == last->capacity) {
            size_t capacity = MIN(MAX(length, (size_t)MIN_CHUNK_BYTES), (size_t)MAX_CHUNK_BYTES);
            last = malloc(sizeof *last + capacity);
            if (last == NULL) {
                tunnel_fail_out_of_memory(stream->tunnel);
                stream_reset(stream, "");
                return;
            }
            *last = (struct chunk){.capacity = capacity};
            list_init(&last->link);
            list_append(&stream->receive_buffer, &last->link);
        }
        size_t chunk_length = MIN(length, last->capacity - last->end);
        memcpy(last->bytes + last->end, bytes, chunk_length);
        last->end += chunk_length;
        bytes += chunk_length;
        length -= chunk_length;
    }
}

bool stream_validate_data(struct stream *stream, struct frame_header header) {
    if (stream->state != STREAM_OPEN || stream->end_received || header.sequence != stream->received_bytes ||
        !window_spend(&stream->window, header.length))
        return tunnel_fail_protocol(stream->tunnel);
    stream->received_bytes += header.length;
    return header.length > 0;
}

void stream_deliver(struct stream *stream, const uint8_t *bytes, size_t length) {
    if (stream->state != STREAM_OPEN)
        return;
    size_t consumed = list_is_empty(&stream->receive_buffer) ? deliver_to_application(stream, bytes, length) : 0;
    buffer_data(stream, bytes + consumed, length - consumed);
}

static void finish_if_done(struct stream *stream) {
    if (stream->end_received && !stream->end_delivered && list_is_empty(&stream->receive_buffer) &&
        stream->state == STREAM_OPEN) {
        stream->end_delivered = true;
        get_mux(stream)->handlers->on_eof(stream);
        if (stream->state == STREAM_OPEN)
            send_empty_frame(stream, TUNNEL_END_ACK, 0);
    }
    if (stream->reset_text != NULL)
        close_stream(stream, STREAM_RESET, stream->reset_text);
    else if (stream->end_delivered && stream->end_confirmed)
        close_stream(stream, STREAM_FINISHED, "the stream has finished");
}

void stream_process_pending(struct stream *stream) {
    while (stream->state == STREAM_OPEN && !list_is_empty(&stream->receive_buffer)) {
        struct chunk *first = CONTAINER_OF(stream->receive_buffer.next, struct chunk, link);
        first->start += deliver_to_application(stream, first->bytes + first->start, first->end - first->start);
        if (first->start < first->end)
            return;
        free(CONTAINER_OF(list_pop_front(&stream->receive_buffer), struct chunk, link));
    }
    if (stream->state == STREAM_ABORTED)
        close_stream(stream, STREAM_RESET, NULL);
    else
        finish_if_done(stream);
}

void streams_expire_draining(struct tunnel_mux *mux) {
    for (struct list *node = mux->draining.next; node != &mux->draining;) {
        struct stream *stream = CONTAINER_OF(node, struct stream, draining_node);
        node = node->next;
        if (mux->now_ms - stream->last_consumed_ms >=
            (stream->write_blocked ? BLOCKED_WRITER_DRAIN_TIMEOUT_MS : DRAIN_TIMEOUT_MS))
            close_stream(stream, STREAM_RESET, stream->reset_text);
    }
}

/* Evicts the newest stream of the peer name that has the most, to free a slot for `requester`. The newest has the least
 * work to lose. */
static void evict_stream(struct tunnel *requester) {
    struct peer_usage *usage = peer_usage_find_victim(requester->mux, requester->peer.name, PEER_STREAMS);
    if (usage == NULL)
        return;
    struct list *node = usage->tunnels.previous;
    while (list_is_empty(&CONTAINER_OF(node, struct tunnel, sibling)->streams))
        node = node->previous;
    struct tunnel *tunnel = CONTAINER_OF(node, struct tunnel, sibling);
    struct stream *stream = CONTAINER_OF(tunnel->streams.previous, struct stream, sibling);
    struct error error;
    error_format(&error, "%s lost a stream to %s: the stream limit was reached, and it had the most", tunnel->name,
                 requester->name);
    send_reset(tunnel, stream->id, "evicted at the stream limit, because our name had the most streams");
    close_stream(stream, STREAM_BROKEN, error.text);
}

static void handle_open(struct tunnel *tunnel, uint32_t id) {
    if (tunnel->initiator || id <= tunnel->last_stream_id) {
        tunnel_fail_protocol(tunnel);
        return;
    }
    tunnel->last_stream_id = id;
    if (tunnel->mux->stream_count >= tunnel->mux->max_streams)
        evict_stream(tunnel);
    struct stream *stream = stream_new(tunnel, id);
    if (stream == NULL)
        send_reset(tunnel, id, "it is at its stream limit");
    else
        tunnel->mux->handlers->on_request(tunnel->mux->user, stream);
}

static void handle_reset(struct stream *stream, const uint8_t *body, size_t length) {
    const struct tunnel *tunnel = stream->tunnel;
    char peer_text[STREAM_MAX_TEXT + 1] = "";
    for (size_t i = 0; i < MIN(length, (size_t)STREAM_MAX_TEXT); i++)
        peer_text[i] = (char)(body[i] >= ' ' && body[i] <= '~' ? body[i] : '?');
    const char *colon = length > 0 ? ": " : "";
    struct error error;
    if (stream->state == STREAM_OPENING)
        error_format(&error, "the service behind %s:%u is unreachable%s%s", tunnel->name, tunnel->peer.port, colon,
                     peer_text);
    else
        error_format(&error, "%s reset the connection%s%s", tunnel->name, colon, peer_text);
    if (list_is_empty(&stream->receive_buffer) || (stream->reset_text = strdup(error.text)) == NULL) {
        close_stream(stream, stream->state == STREAM_OPENING ? STREAM_UNREACHABLE : STREAM_RESET, error.text);
        return;
    }
    stream->credit = 0;
    stream->last_consumed_ms = tunnel->mux->now_ms;
    list_append(&tunnel->mux->draining, &stream->draining_node);
}

/* Returns false if the frame is invalid in the stream's state. Ignores unknown frame kinds. */
static bool apply_frame(struct stream *stream, struct frame_header header, const uint8_t *body) {
    switch (header.kind) {
    case TUNNEL_ACCEPT:
        if (stream->state != STREAM_OPENING)
            return false;
        stream->state = STREAM_OPEN;
        schedule_writable(stream);
        get_mux(stream)->handlers->on_open(stream);
        return true;
    case TUNNEL_CREDIT:
        stream->credit += (uint32_t)header.sequence;
        schedule_writable(stream);
        return true;
    case TUNNEL_RETURN:
        return window_reclaim_credit(&stream->window, get_window_share(stream), header.sequence);
    case TUNNEL_END:
        if (stream->state != STREAM_OPEN || stream->end_received || header.sequence != stream->received_bytes)
            return false;
        stream->end_received = true;
        finish_if_done(stream);
        return true;
    case TUNNEL_END_ACK:
        if (!stream->end_sent)
            return false;
        stream->end_confirmed = true;
        finish_if_done(stream);
        return true;
    case TUNNEL_RESET:
        handle_reset(stream, body, header.length);
        return true;
    default:
        return true;
    }
}

/* Frames for an unknown stream are ignored: they may have been in flight when it was reset. */
void stream_handle_frame(struct tunnel *tunnel, struct frame_header header, const uint8_t *body) {
    if (header.kind == TUNNEL_OPEN) {
        handle_open(tunnel, header.session);
        return;
    }
    struct stream *stream = stream_find(tunnel, header.session);
    if (stream != NULL && !apply_frame(stream, header, body))
        tunnel_fail_protocol(tunnel);
}

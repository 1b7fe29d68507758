/* The stream API: connects the tunnel_mux of proto/tunnel to the client's link and event handler. */
#include <stdlib.h>

#include "client/lib/connection/module.h"
#include "proto/tunnel/tunnel.h"

struct streams {
    struct module module;
    struct tunnel_mux *mux;
    size_t unconsumed_bytes; /* of the current data event, as set by throng_stream_hold */
    bool write_blocked;      /* the link refused a packet in this iteration */
};

/* A throng_stream is the public, opaque name of a tunnel_mux stream. */
static struct stream *unwrap_stream(struct throng_stream *stream) {
    return (struct stream *)stream;
}

static struct streams *get_stream_owner(const struct stream *stream) {
    return stream_get_mux_user(stream);
}

static void emit_stream_event(struct stream *stream, struct throng_event event) {
    event.stream = (struct throng_stream *)stream;
    client_emit_event(get_stream_owner(stream)->module.client, event);
}

static bool on_transmit(void *user, struct address to, const uint8_t *bytes, size_t length) {
    struct streams *streams = user;
    struct throng *client = streams->module.client;
    uint8_t *payload;
    enum endpoint_result result = ENDPOINT_WAIT;
    if (client_is_writable(client))
        result = endpoint_send_message(client_get_endpoint(client), 0, to, tunnel_mux_get_message_id(streams->mux),
                                       MESSAGE_STREAM, length, &payload);
    if (result == ENDPOINT_OK)
        memcpy(payload, bytes, length);
    /* A packet that is too large for this relay is dropped, and the peer detects the gap. */
    streams->write_blocked = result != ENDPOINT_OK && result != ENDPOINT_TOO_LARGE;
    return !streams->write_blocked;
}

static void on_requested(void *user, struct stream *stream) {
    (void)user;
    emit_stream_event(stream, (struct throng_event){.type = THRONG_EVENT_STREAM_REQUESTED});
}

static void on_rejected(void *user, struct address from, const char *text) {
    client_emit_event(
        ((struct streams *)user)->module.client,
        (struct throng_event){.type = THRONG_EVENT_TURNED_AWAY, .peer = {from.name, from.port}, .text = text});
}

static void on_opened(struct stream *stream) {
    emit_stream_event(stream, (struct throng_event){.type = THRONG_EVENT_STREAM_OPENED});
}

static size_t on_data(struct stream *stream, const uint8_t *bytes, size_t length) {
    struct streams *streams = get_stream_owner(stream);
    streams->unconsumed_bytes = 0;
    emit_stream_event(stream,
                      (struct throng_event){.type = THRONG_EVENT_STREAM_DATA, .payload = bytes, .length = length});
    return length - MIN(streams->unconsumed_bytes, length);
}

static void on_eof(struct stream *stream) {
    emit_stream_event(stream, (struct throng_event){.type = THRONG_EVENT_STREAM_ENDED});
}

static void on_writable(struct stream *stream) {
    emit_stream_event(stream, (struct throng_event){.type = THRONG_EVENT_STREAM_WRITABLE});
}

static void on_closed(struct stream *stream, enum stream_close_reason close_reason, const char *text) {
    static const struct {
        enum throng_status status;
        const char *reason;
    } results[] = {
        [STREAM_FINISHED] = {THRONG_OK, "finished"},
        [STREAM_RESET] = {THRONG_ERR_RESET, "reset"},
        [STREAM_OFFLINE] = {THRONG_ERR_OFFLINE, "offline"},
        [STREAM_REFUSED] = {THRONG_ERR_REFUSED, "refused"},
        [STREAM_UNREACHABLE] = {THRONG_ERR_RESET, "unreachable"},
        [STREAM_UNTRUSTED] = {THRONG_ERR_REFUSED, "untrusted"},
        [STREAM_BROKEN] = {THRONG_ERR_NETWORK, "broken"},
    };
    emit_stream_event(stream, (struct throng_event){.type = THRONG_EVENT_STREAM_CLOSED,
                                                    .status = results[close_reason].status,
                                                    .reason = results[close_reason].reason,
                                                    .text = text});
}

static const struct tunnel_mux_handlers mux_handlers = {on_transmit, on_requested, on_rejected, on_opened,
                                                        on_data,     on_eof,       on_writable, on_closed};

static void notify_link_up(struct streams *streams) {
    const struct throng *client = streams->module.client;
    const struct endpoint *endpoint = client_get_endpoint(client);
    if (endpoint != NULL)
        tunnel_mux_on_link_up(streams->mux, client_get_port(client), endpoint_get_suite(endpoint),
                              endpoint_get_limits(endpoint));
}

static bool on_event(struct module *module, const struct endpoint_event *event) {
    struct streams *streams = CONTAINER_OF(module, struct streams, module);
    tunnel_mux_set_time(streams->mux, client_now_ms(module->client));
    if (event->type == ENDPOINT_MESSAGE && (event->flags & MESSAGE_STREAM) && event->length > 0) {
        tunnel_mux_receive(streams->mux, event->peer, event->bytes, event->length);
        return true;
    }
    if (event->type == ENDPOINT_NOTICE && event->id == tunnel_mux_get_message_id(streams->mux)) {
        tunnel_mux_handle_notice(streams->mux, event->peer, event->notice);
        return true;
    }
    if (event->type == ENDPOINT_READY)
        notify_link_up(streams);
    return false;
}

static void on_disconnect(struct module *module, const struct client_error *error) {
    struct streams *streams = CONTAINER_OF(module, struct streams, module);
    tunnel_mux_set_time(streams->mux, client_now_ms(module->client));
    tunnel_mux_on_link_down(streams->mux, error->text);
    if (error->is_final)
        tunnel_mux_close(streams->mux, error->text);
    tunnel_mux_flush(streams->mux);
}

static uint64_t on_iteration(struct module *module, uint64_t now_ms) {
    struct streams *streams = CONTAINER_OF(module, struct streams, module);
    if (client_is_freed(module->client))
        return UINT64_MAX;
    tunnel_mux_set_time(streams->mux, now_ms);
    if (client_is_closed(module->client))
        tunnel_mux_close(streams->mux, "this end was closed");
    streams->write_blocked = false;
    tunnel_mux_flush(streams->mux);
    if (streams->write_blocked)
        client_request_linger(module->client);
    return tunnel_mux_get_deadline(streams->mux);
}

static void on_free(struct module *module) {
    struct streams *streams = CONTAINER_OF(module, struct streams, module);
    tunnel_mux_free(streams->mux);
    free(streams);
}

static const struct module_ops streams_ops = {on_event, on_disconnect, on_iteration, on_free};

static struct streams *get_or_create_streams(struct throng *client) {
    struct module *module = client_find_module(client, &streams_ops);
    if (module != NULL)
        return CONTAINER_OF(module, struct streams, module);
    struct streams *streams = calloc(1, sizeof *streams);
    if (streams == NULL || (streams->mux = tunnel_mux_new(client_select_kernel(), client_get_profile(client),
                                                          &mux_handlers, streams)) == NULL) {
        free(streams);
        return NULL;
    }
    client_attach_module(client, &streams->module, &streams_ops);
    notify_link_up(streams);
    return streams;
}

/* Attaches the module on demand, so that a client which accepts no streams still sends the peer a rejection. */
void streams_handle_message(struct throng *client, const struct endpoint_event *event) {
    struct streams *streams = client_is_gateway(client) ? NULL : get_or_create_streams(client);
    if (streams != NULL)
        on_event(&streams->module, event);
}

/* Checks that `client` can use streams, and sets `*streams`. On failure, sets `cause`. */
static enum throng_status get_streams_for_call(struct throng *client, struct streams **streams, struct error *cause) {
    enum throng_status status = THRONG_OK;
    if (client_is_closed(client))
        status = THRONG_ERR_CLOSED;
    else if (client_is_udp(client) || client_is_gateway(client))
        status = THRONG_ERR_INVALID;
    else if ((*streams = get_or_create_streams(client)) == NULL)
        status = THRONG_ERR_NOMEM;
    if (status != THRONG_OK)
        error_format(cause, "%s",
                     status == THRONG_ERR_INVALID ? "tunnels run over TCP, and not on a gateway"
                                                  : throng_status_text(status));
    return status;
}

enum throng_status throng_allow(struct throng *client, const char *name, struct throng_error *error) {
    struct streams *streams;
    struct error cause;
    char canonical_name[NAME_BYTES];
    enum throng_status status = name_parse(name, strlen(name), canonical_name, &cause)
                                    ? get_streams_for_call(client, &streams, &cause)
                                    : THRONG_ERR_INVALID;
    if (status != THRONG_OK)
        return client_return_error(status, &cause, error);
    if (tunnel_mux_allow_peer(streams->mux, canonical_name))
        return THRONG_OK;
    error_format(&cause, "the allowlist is full; at most %d names can be allowed", TUNNEL_MUX_MAX_ALLOWED);
    return client_return_error(THRONG_ERR_NOMEM, &cause, error);
}

enum throng_status throng_limit_streams(struct throng *client, uint32_t max_streams) {
    struct streams *streams;
    enum throng_status status =
        max_streams > 0 ? get_streams_for_call(client, &streams, &(struct error){0}) : THRONG_ERR_INVALID;
    if (status == THRONG_OK)
        tunnel_mux_set_max_streams(streams->mux, max_streams);
    return status;
}

enum throng_status throng_stream_open(struct throng *client, const char *address, struct throng_stream **stream,
                                      struct throng_error *error) {
    struct streams *streams;
    struct error cause;
    char name[NAME_BYTES];
    uint32_t port;
    enum throng_status status = address_split(address, name, &port, &cause)
                                    ? get_streams_for_call(client, &streams, &cause)
                                    : THRONG_ERR_INVALID;
    if (status != THRONG_OK)
        return client_return_error(status, &cause, error);
    tunnel_mux_set_time(streams->mux, client_now_ms(client));
    struct stream *opened = tunnel_mux_open_stream(streams->mux, name, port, NULL, &cause);
    if (opened == NULL)
        return client_return_error(THRONG_ERR_NOMEM, &cause, error);
    *stream = (struct throng_stream *)opened;
    client_schedule_iteration(client);
    return THRONG_OK;
}

/* Schedules an iteration and returns the internal stream. For calls that create work for the multiplexer. */
static struct stream *schedule_and_unwrap(struct throng_stream *stream) {
    client_schedule_iteration(get_stream_owner(unwrap_stream(stream))->module.client);
    return unwrap_stream(stream);
}

void throng_stream_accept(struct throng_stream *stream) {
    stream_accept(schedule_and_unwrap(stream));
}

void throng_stream_set_user(struct throng_stream *stream, void *user) {
    stream_set_user(unwrap_stream(stream), user);
}

void *throng_stream_user(const struct throng_stream *stream) {
    return stream_get_user((const struct stream *)stream);
}

const char *throng_stream_peer(const struct throng_stream *stream) {
    return stream_get_peer_name((const struct stream *)stream);
}

size_t throng_stream_room(struct throng_stream *stream) {
    return stream_get_write_space(unwrap_stream(stream));
}

size_t throng_stream_write(struct throng_stream *stream, const void *bytes, size_t length) {
    return stream_write(schedule_and_unwrap(stream), bytes, length);
}

void throng_stream_hold(struct throng_stream *stream, size_t length) {
    get_stream_owner(unwrap_stream(stream))->unconsumed_bytes = length;
}

void throng_stream_resume(struct throng_stream *stream) {
    stream_resume(schedule_and_unwrap(stream));
}

void throng_stream_shutdown(struct throng_stream *stream) {
    stream_shutdown(schedule_and_unwrap(stream));
}

void throng_stream_reset(struct throng_stream *stream, const char *text) {
    stream_reset(schedule_and_unwrap(stream), text != NULL ? text : "");
}

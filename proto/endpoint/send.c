/* The send path. Any send may start a rekey, or be blocked by one. */
#include "proto/endpoint/internal.h"

static void request_rekey(struct endpoint *endpoint, struct endpoint_session *session) {
    if (session == endpoint->primary) {
        endpoint_request_rekey(endpoint);
    } else if (!session->rekey_requested) {
        session->rekey_requested = true;
        endpoint_send_simple_control(endpoint, session, WIRE__CONTROL__BODY_RENEW, 0);
    }
}

/* Checks that `session` may send a record of `length` bytes now. Requests any rekey first, because nothing may modify
 * the batch between adding a record and the caller filling it in. */
static inline enum endpoint_result prepare_send(struct endpoint *endpoint, struct endpoint_session *session,
                                                size_t length) {
    if (UNLIKELY(session == NULL))
        return ENDPOINT_NO_SESSION;
    uint32_t limit = endpoint_get_ordinary_limit(endpoint);
    if (UNLIKELY(flow_needs_rekey(&session->out, endpoint->limits.block_limit) ||
                 !flow_has_capacity(&session->out, length, limit)))
        request_rekey(endpoint, session);
    if (UNLIKELY(endpoint->switching || !flow_has_capacity(&session->out, length, limit))) {
        session->write_blocked = true;
        return ENDPOINT_WAIT;
    }
    return ENDPOINT_OK;
}

/* Returns the session that sends from `port`, or NULL if it is not usable. */
static inline struct endpoint_session *get_send_session(const struct endpoint *endpoint, uint32_t port) {
    if (UNLIKELY(endpoint->state != STATE_READY))
        return NULL;
    if (!endpoint->options.gateway)
        return endpoint->primary;
    struct endpoint_session *session = ports_get_slot(endpoint, port);
    return session != NULL && session->id != 0 && !session->closing ? session : NULL;
}

/* Adds a record that starts with the message prefix (`to` and `id`), and sets `*payload` to the bytes after it. */
static inline enum endpoint_result add_addressed_record(struct endpoint *endpoint, uint32_t port, uint8_t kind,
                                                        struct address to, uint32_t id, uint8_t flags, size_t length,
                                                        uint8_t **payload) {
    struct endpoint_session *session = get_send_session(endpoint, port);
    if (UNLIKELY(session != NULL && length > endpoint->max_payload))
        return ENDPOINT_TOO_LARGE;
    enum endpoint_result result = prepare_send(endpoint, session, MESSAGE_PREFIX_BYTES + length);
    if (UNLIKELY(result != ENDPOINT_OK))
        return result;
    uint8_t *plaintext = engine_add_record(endpoint, session, kind, flags, MESSAGE_PREFIX_BYTES + length);
    store_be64(plaintext + MESSAGE_NAME_OFFSET, to.name);
    store_be32(plaintext + MESSAGE_PORT_OFFSET, to.port);
    store_be32(plaintext + MESSAGE_ID_OFFSET, id);
    *payload = plaintext + MESSAGE_PREFIX_BYTES;
    return ENDPOINT_OK;
}

enum endpoint_result endpoint_send_message(struct endpoint *endpoint, uint32_t port, struct address to, uint32_t id,
                                           uint8_t flags, size_t length, uint8_t **payload) {
    return add_addressed_record(endpoint, port, FRAME_MESSAGE, to, id, flags, length, payload);
}

enum endpoint_result endpoint_send_ack(struct endpoint *endpoint, uint32_t port, struct address to, uint32_t id) {
    uint8_t *unused_payload;
    return add_addressed_record(endpoint, port, FRAME_ACK, to, id, 0, 0, &unused_payload);
}

enum endpoint_result endpoint_send_decline(struct endpoint *endpoint, uint32_t port, struct address to, uint32_t id) {
    uint8_t *unused_payload;
    return add_addressed_record(endpoint, port, FRAME_DECLINE, to, id, 0, 0, &unused_payload);
}

enum endpoint_result endpoint_send_record(struct endpoint *endpoint, uint32_t port, uint8_t kind, uint8_t flags,
                                          size_t length, uint8_t **plaintext) {
    struct endpoint_session *session = get_send_session(endpoint, port);
    if (session != NULL &&
        (length > UINT16_MAX || flow_count_blocks(length) > endpoint_get_ordinary_limit(endpoint) ||
         (endpoint->options.udp && suite_get_record_bytes(endpoint->suite, length) > endpoint->limits.max_datagram)))
        return ENDPOINT_TOO_LARGE;
    enum endpoint_result result = prepare_send(endpoint, session, length);
    if (result == ENDPOINT_OK)
        *plaintext = engine_add_record(endpoint, session, kind, flags, length);
    return result;
}

enum endpoint_result endpoint_send_store(struct endpoint *endpoint, uint32_t port, uint8_t flags, size_t length,
                                         uint8_t **plaintext) {
    return endpoint_send_record(endpoint, port, FRAME_STORE, flags, length, plaintext);
}

static enum endpoint_result send_control_request(struct endpoint *endpoint, struct endpoint_session *session,
                                                 const Wire__Control *control) {
    enum endpoint_result result = prepare_send(endpoint, session, wire__control__get_packed_size(control));
    if (result == ENDPOINT_OK)
        endpoint_send_control(endpoint, session, control, false);
    return result;
}

enum endpoint_result endpoint_send_whois(struct endpoint *endpoint, uint32_t port, uint64_t name) {
    Wire__Whois whois = WIRE__WHOIS__INIT;
    whois.hash = name;
    Wire__Control control = WIRE__CONTROL__INIT;
    control.body_case = WIRE__CONTROL__BODY_WHOIS;
    control.whois = &whois;
    return send_control_request(endpoint, get_send_session(endpoint, port), &control);
}

enum endpoint_result endpoint_open_ports(struct endpoint *endpoint, uint32_t first_port, uint32_t count) {
    if (!endpoint->options.gateway || endpoint->state != STATE_READY)
        return ENDPOINT_NO_SESSION;
    if (count == 0 || count - 1 > UINT32_MAX - first_port)
        return ENDPOINT_TOO_LARGE;
    if (endpoint->pending_open_count == GATEWAY_MAX_OPENS)
        return ENDPOINT_WAIT;
    Wire__Open open = WIRE__OPEN__INIT;
    open.first_port = first_port;
    open.count = count;
    Wire__Control control = WIRE__CONTROL__INIT;
    control.body_case = WIRE__CONTROL__BODY_OPEN;
    control.open = &open;
    enum endpoint_result result = send_control_request(endpoint, endpoint->primary, &control);
    endpoint->pending_open_count += result == ENDPOINT_OK;
    return result;
}

bool endpoint_has_port(const struct endpoint *endpoint, uint32_t port) {
    const struct endpoint_session *session =
        endpoint->ports != NULL ? ports_get_slot(endpoint, port) : endpoint->primary;
    return session != NULL && session->id != 0;
}

bool endpoint_is_opening(const struct endpoint *endpoint) {
    return endpoint->pending_open_count > 0;
}

enum endpoint_result endpoint_close_port(struct endpoint *endpoint, uint32_t port) {
    struct endpoint_session *session = endpoint->options.gateway ? get_send_session(endpoint, port) : NULL;
    if (session == NULL)
        return ENDPOINT_NO_SESSION;
    session->closing = true;
    endpoint_send_simple_control(endpoint, session, WIRE__CONTROL__BODY_CLOSE, 0);
    return ENDPOINT_OK;
}

void endpoint_prefetch(const struct endpoint *endpoint, uint32_t port) {
    const struct endpoint_session *session =
        endpoint->ports != NULL ? ports_get_slot(endpoint, port) : endpoint->primary;
    if (session != NULL) {
        __builtin_prefetch(session, 1);
        __builtin_prefetch(session->key);
    }
}

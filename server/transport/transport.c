#include "server/transport/transport.h"

#include <stdlib.h>

#include "server/transport/progress.h"
#include "server/transport/tcp.h"
#include "server/transport/udp.h"

bool transport_init(struct transport *transport, struct context *context, const struct transport_handlers *handlers,
                    const int *udp_fds, unsigned link_bits, size_t trailer_bytes) {
    const size_t strides[] = {[LINK_CLASS_UDP] = sizeof(struct udp_link) + trailer_bytes,
                              [LINK_CLASS_TCP] = sizeof(struct tcp_connection) + trailer_bytes};
    transport->context = context;
    transport->handlers = handlers;
    transport->epoll_fd = -1;
    for (size_t pause = 0; pause < PAUSE_REASON_COUNT; pause++)
        transport->paused_heads[pause] = TABLE_NONE;
    transport->input = budget_alloc(TRANSPORT_INPUT_BYTES + TRANSPORT_OVERREAD_BYTES, ALLOC_NEW_CLIENT);
    return transport->input != NULL && table_init(&transport->links, 0, link_bits, strides, COUNT_OF(strides)) &&
           (udp_fds == NULL || (udp_init(transport, udp_fds) && tcp_init(transport)));
}

void transport_destroy(struct transport *transport) {
    tcp_destroy(transport);
    udp_destroy(transport);
    table_destroy(&transport->links);
    budget_free(transport->input, TRANSPORT_INPUT_BYTES + TRANSPORT_OVERREAD_BYTES);
}

void transport_flush(struct transport *transport) {
    transport->handlers->before_write(transport);
    transport->input_used = transport->read_count = 0;
    udp_write(transport);
    tcp_write_dirty(transport);
}

bool transport_has_work(const struct transport *transport) {
    return transport->paused_heads[PAUSE_ENDING] != TABLE_NONE || !SLIST_EMPTY(&transport->dirty_connections);
}

/* TCP connections need no action here: they check `context->state` before each read. */
void transport_stop_reading(struct transport *transport) {
    udp_stop_reading(transport);
}

size_t transport_get_link_size(bool is_tcp) {
    return is_tcp ? sizeof(struct tcp_connection) : sizeof(struct udp_link);
}

uint8_t *link_reserve(struct transport *transport, struct link *link, size_t size, enum alloc_priority priority) {
    if (link->tcp)
        return tcp_reserve(transport, link_get_connection(link), size, priority);
    if (!link->path_validated)
        link->send_credit = (link->send_credit - size) & LINK_MAX_SEND_CREDIT;
    return udp_reserve(transport, link, size);
}

bool link_check_deadlines(struct transport *transport, struct link *link) {
    const struct settings *settings = context_get_settings(transport->context);
    struct tcp_connection *connection = link_get_connection(link);
    if (link->tcp)
        tcp_check_connection(transport, connection);
    if (link->ending)
        return false;
    if (link->tcp)
        return progress_is_timed_out(transport, connection);
    if (link->sleeper && link->confirmed)
        return false;
    return transport_get_elapsed_ms(transport, link->last_received_tick) >
           (link->confirmed ? KEEPALIVE_PERIODS * settings->keepalive_ms : settings->handshake_timeout_ms);
}

void link_release(struct transport *transport, uint32_t index) {
    const struct link *link = transport_get_link(transport, index);
    if (!link->tcp ||
        (link_get_connection(link)->state == CONNECTION_CLOSED && link_get_tcp_state(link)->gateway == NULL))
        table_free_slot(&transport->links, index);
}

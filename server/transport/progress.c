#include "server/transport/progress.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "proto/endpoint/round_trip.h"

static struct tcp_info get_tcp_info(const struct link *link) {
    struct tcp_info info = {0};
    getsockopt(link_get_connection(link)->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

/* Returns twice the round-trip time of `link`, capped at `max_ms` because a client can inflate it by delaying ACKs. */
static uint64_t get_double_rtt_ms(const struct link *link, uint64_t max_ms) {
    return MIN(get_tcp_info(link).tcpi_rtt / 500, max_ms);
}

bool tcp_connection_has_unsent(const struct link *link) {
    int unsent = 0;
    return link_get_queued_bytes(link) > 0 ||
           (ioctl(link_get_connection(link)->fd, SIOCOUTQNSD, &unsent) == 0 && unsent > 0);
}

bool tcp_connection_is_stalled(const struct transport *transport, const struct link *link) {
    return link_get_queued_bytes(link) > 0 &&
           get_tcp_info(link).tcpi_last_data_sent > context_get_settings(transport->context)->stall_timeout_ms;
}

uint64_t tcp_connection_get_unacked_ms(const struct link *link) {
    struct tcp_info info = get_tcp_info(link);
    return info.tcpi_unacked > 0 ? info.tcpi_last_ack_recv : 0;
}

/* Returns whether `link` has unsent bytes, and both sent data and received an ACK within `within_ms`. Such a client may
 * be silent only because the responses to its pings are queued behind other data. */
static bool is_draining_backlog(const struct link *link, uint64_t within_ms) {
    struct tcp_info info = get_tcp_info(link);
    return tcp_connection_has_unsent(link) && info.tcpi_state == TCP_ESTABLISHED &&
           info.tcpi_last_data_sent < within_ms && info.tcpi_last_ack_recv < within_ms;
}

/* Each received byte of a partial frame extends the timeout by its transfer time on the slowest supported link, so the
 * maximum frame size bounds the extension. */
bool progress_is_timed_out(const struct transport *transport, struct tcp_connection *connection) {
    const struct settings *settings = context_get_settings(transport->context);
    struct link *link = &connection->link;
    const struct block *partial = connection->partial_frame;
    uint64_t since_record_ms = transport_get_elapsed_ms(transport, link->last_received_tick);
    uint64_t transfer_allowance_ms = partial != NULL ? slow_link_get_transfer_ms(partial->end) : 0;
    if (!link->confirmed) {
        uint64_t timeout_ms = settings->handshake_timeout_ms +
                              MIN(transfer_allowance_ms, slow_link_get_transfer_ms(FRAME_MAX_UNSEALED_BYTES));
        return since_record_ms > timeout_ms && since_record_ms > timeout_ms + get_double_rtt_ms(link, timeout_ms);
    }
    if (connection->pause_reason != PAUSE_NONE)
        return false;
    uint64_t timeout_ms = KEEPALIVE_PERIODS * settings->keepalive_ms;
    if (partial != NULL && connection->epoll_events & EPOLLIN) {
        uint64_t frame_age_ms = transport_get_elapsed_ms(transport, connection->partial_frame_tick);
        uint64_t idle_ms = MIN(frame_age_ms, context_now_ms(transport->context) - partial->read_ns / 1000000);
        if (frame_age_ms > settings->frame_timeout_ms + transfer_allowance_ms ||
            idle_ms > MIN(settings->frame_timeout_ms, timeout_ms))
            return true;
    }
    if (since_record_ms <= timeout_ms + transfer_allowance_ms)
        return false;
    if (!is_draining_backlog(link, timeout_ms))
        return true;
    link->last_received_tick = transport_get_tick(transport);
    return false;
}

bool progress_may_close(const struct transport *transport, const struct tcp_connection *connection) {
    const struct link *link = &connection->link;
    uint64_t closing_ms = transport_get_elapsed_ms(transport, link->last_received_tick);
    if (connection->retains_identity)
        return closing_ms > context_get_settings(transport->context)->stall_timeout_ms;
    return closing_ms > TCP_CONNECTION_LINGER_MS &&
           closing_ms > TCP_CONNECTION_LINGER_MS + get_double_rtt_ms(link, 8000);
}

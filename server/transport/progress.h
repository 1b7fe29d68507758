/* Timeouts of TCP connections. They depend on transfer progress, so that a slow link is not mistaken for a dead one.
 * The kernel's TCP_INFO is queried only for a link that has a send queue or appears to have timed out. */
#ifndef THRONG_SERVER_TRANSPORT_PROGRESS_H
#define THRONG_SERVER_TRANSPORT_PROGRESS_H

#include "server/transport/transport.h"

/* Returns whether `connection`, which has not ended, has exceeded its handshake, idle or partial frame timeout. */
bool progress_is_timed_out(const struct transport *transport, struct tcp_connection *connection);

/* Returns whether `connection`, which has ended, has exceeded the time allowed for delivering its remaining bytes. */
bool progress_may_close(const struct transport *transport, const struct tcp_connection *connection);

#endif

/* A worker's UDP sockets. Datagrams are received and sent in batches, and each is sent from the local address that the
 * client used. */
#ifndef THRONG_SERVER_TRANSPORT_UDP_H
#define THRONG_SERVER_TRANSPORT_UDP_H

#include "server/transport/transport.h"

/* Allocates the buffers and starts polling `fds`, which has one socket for each address in relay.listen. Returns false
 * on failure. */
bool udp_init(struct transport *transport, const int *fds);

/* Stops polling the sockets. Accepts a transport without sockets. */
void udp_stop_reading(struct transport *transport);

/* Frees the buffers, without closing the sockets. Accepts a transport without sockets. */
void udp_destroy(struct transport *transport);

/* Reserves `size` bytes in a datagram to `link`, coalesced with the session's previous record if it fits. Sends the
 * queued datagrams first if the output buffer is full. Never fails. */
uint8_t *udp_reserve(struct transport *transport, const struct link *link, size_t size);

/* Sends all queued datagrams. Drops and counts those that the socket rejects. */
void udp_write(struct transport *transport);

#endif

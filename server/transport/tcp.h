/* TCP connections on a worker's event loop: reading, writing send queues, and closing. */
#ifndef THRONG_SERVER_TRANSPORT_TCP_H
#define THRONG_SERVER_TRANSPORT_TCP_H

#include "server/transport/transport.h"

/* Creates the epoll set for TCP connections and registers it with the event loop. Returns false on failure. */
bool tcp_init(struct transport *transport);
void tcp_destroy(struct transport *transport);

/* Reserves `size` bytes in the send queue of `connection` and marks it dirty. `priority` applies only once the queue
 * holds BLOCK_LARGE_BYTES; before that ALLOC_ESSENTIAL is used. Returns NULL if out of memory. */
uint8_t *tcp_reserve(struct transport *transport, struct tcp_connection *connection, size_t size,
                     enum alloc_priority priority);

/* Writes the send queue and updates the epoll events of every dirty connection. */
void tcp_write_dirty(struct transport *transport);

/* Closes `connection` if it has ended and its linger time has expired. If it is open but not being read, marks it dirty
 * so that the next flush re-evaluates that. Called by the sweep. */
void tcp_check_connection(struct transport *transport, struct tcp_connection *connection);

#endif

/* Grants the port sessions of gateways, and removes them after a gateway disconnects, in bounded batches per loop
 * iteration. */
#ifndef THRONG_SERVER_HANDSHAKE_GATEWAY_H
#define THRONG_SERVER_HANDSHAKE_GATEWAY_H

#include "server/handshake/handshakes.h"

/* Allocates the gateway state of `tcp_link`. Returns false if out of memory. */
bool gateway_create(struct link *tcp_link);

/* Queues a request to open `count` ports from `first_port`. Returns false if GATEWAY_MAX_OPENS requests are already
 * outstanding or the range exceeds 32 bits. */
bool gateway_enqueue_open(struct handshakes *handshakes, struct link *tcp_link, uint32_t first_port, uint32_t count);

/* Schedules the removal of the port sessions of `tcp_link`, whose own session has ended. Does nothing if it is not a
 * gateway. */
void gateway_schedule_cleanup(struct handshakes *handshakes, struct link *tcp_link);

/* Grants or removes one batch of ports for each gateway that has pending work. Returns whether it made progress, in
 * which case it should be called again without waiting. */
bool gateway_process_pending(struct handshakes *handshakes);

#endif

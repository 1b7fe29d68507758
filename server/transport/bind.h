/* The relay's listening sockets: at each address one for TCP, and one UDP socket for each worker. */
#ifndef THRONG_SERVER_TRANSPORT_BIND_H
#define THRONG_SERVER_TRANSPORT_BIND_H

#include <stdbool.h>

#include "server/config/settings.h"

/* Zero-initialize it. */
struct bound_sockets {
    struct listen_addresses addresses; /* as bound, with the actual ports */
    size_t tcp_count;
    int tcp_fds[SETTINGS_MAX_LISTEN];
    size_t udp_counts[SETTINGS_MAX_WORKERS];
    int udp[SETTINGS_MAX_WORKERS][SETTINGS_MAX_LISTEN]; /* indexed by worker, then by address */
};

/* Binds sockets to every address in `settings->listen`. The kernel steers each datagram to the worker that owns its
 * session: the session's index >> `worker_shift`. On failure, closes all sockets, sets `error` and returns false. */
bool bind_sockets(struct bound_sockets *sockets, const struct settings *settings, unsigned worker_shift,
                  struct error *error);

/* Closes the TCP listening sockets, and leaves the UDP sockets open. */
void bound_sockets_close_tcp(struct bound_sockets *sockets);
void bound_sockets_close(struct bound_sockets *sockets);

#endif

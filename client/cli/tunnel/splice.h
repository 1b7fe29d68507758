/* Copies data between a TCP socket and a stream. The socket closes cleanly only if the stream does; otherwise it is
 * reset. In both directions, data received before a reset is forwarded before the reset. */
#ifndef THRONG_CLIENT_CLI_TUNNEL_SPLICE_H
#define THRONG_CLIENT_CLI_TUNNEL_SPLICE_H

#include "client/cli/connection.h"

/* Raises RLIMIT_NOFILE to its hard limit, since each connection uses a descriptor. Returns the number of connections
 * that the limit allows. Call it before splice_attach. */
uint32_t splice_raise_fd_limit(void);

/* Connects the non-blocking socket `fd` to `stream`, taking ownership of `fd` and of the stream's user pointer. On
 * failure it resets both. `is_open` says whether the stream is already open. `error` is 0, or the errno if the socket's
 * peer has already reset it. */
void splice_attach(int fd, struct throng_stream *stream, bool is_open, int error);

/* Handles any stream event. Ignores streams that are not attached. */
void splice_handle_event(const struct throng_event *event);

#endif

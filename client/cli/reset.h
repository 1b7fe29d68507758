/* Closes a TCP connection with RST, so that its peer cannot mistake a failure for a clean close. */
#ifndef THRONG_CLIENT_CLI_RESET_H
#define THRONG_CLIENT_CLI_RESET_H

#include <stdbool.h>

enum { RESET_MAX_DRAINING_SOCKETS = 64 };

/* Sets whether closing `fd` sends RST (SO_LINGER with a zero timeout). That also applies if this process crashes. */
void reset_set_on_close(int fd, bool enable);

/* Resets the connection immediately, and closes `fd`. */
void reset_socket(int fd);

/* Takes ownership of `fd`, and resets it once its send queue has drained or stalled, because a reset discards unsent
 * data. If RESET_MAX_DRAINING_SOCKETS are already draining, the one that has been stalled longest is reset. */
void reset_socket_after_drain(int fd);

#endif

/* Accepts TCP connections on the main thread, within the limits, and assigns each to the worker with the fewest. */
#ifndef THRONG_SERVER_WORKER_LISTENER_H
#define THRONG_SERVER_WORKER_LISTENER_H

#include "server/worker/worker.h"

/* Starts accepting on the TCP sockets of `relay`, which keeps ownership of them. Returns NULL on failure. */
struct listener *listener_start(struct relay *relay, uv_loop_t *loop);

/* Returns how many times accepting has been paused at a limit. */
uint64_t listener_get_pause_count(const struct listener *listener);

/* Stops accepting. `listener` is freed when the event loop next runs. */
void listener_stop(struct listener *listener);

#endif

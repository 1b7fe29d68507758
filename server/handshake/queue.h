/* Queues HELLO frames, so that handshakes use only a bounded share of each loop iteration. The registry lock must not
 * be held when calling these functions. */
#ifndef THRONG_SERVER_HANDSHAKE_QUEUE_H
#define THRONG_SERVER_HANDSHAKE_QUEUE_H

#include "server/handshake/handshakes.h"

/* Handles a received HELLO of at most FRAME_MAX_UNSEALED_BYTES. Sends rejections, cookies and cached responses
 * immediately, and otherwise queues a copy. `tcp_link` is NULL for UDP. */
void hello_handle_frame(struct handshakes *handshakes, struct link *tcp_link, const struct ip_path *path,
                        const uint8_t *frame, size_t size);

/* Cancels the queued HELLO, if any, of `tcp_link`, which has ended. */
void hello_abandon(struct link *tcp_link);

/* Processes queued HELLOs, with priority for due rekeys, until the monotonic time `deadline_ns`, but does at least the
 * work of one full handshake. Returns whether any remain. */
bool hello_process_queue(struct handshakes *handshakes, uint64_t deadline_ns);

#endif

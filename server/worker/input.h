/* Splits received bytes into frames, batches the records, and dispatches them in arrival order. */
#ifndef THRONG_SERVER_WORKER_INPUT_H
#define THRONG_SERVER_WORKER_INPUT_H

#include "server/handshake/handshakes.h"
#include "server/session/open.h"

struct frame_input {
    struct handshakes *handshakes;
    size_t count;
    uint64_t dispatched_count; /* records dispatched since the worker last reset it */
    struct received_record received_records[BATCH_RECORDS];
};

/* Implements `transport_handlers.on_tcp_data`. Returns the number of bytes consumed as complete frames. */
size_t input_handle_tcp_data(struct frame_input *input, struct link *tcp_link, uint8_t *bytes, size_t size);

/* Implements `transport_handlers.on_tcp_end`: dispatches the batched records, and ends `tcp_link` with `reason`. */
void input_handle_tcp_end(struct frame_input *input, struct link *tcp_link, Wire__Reason reason);

/* Implements `transport_handlers.on_datagrams`. Dispatches all their records before it returns. */
void input_handle_datagrams(struct frame_input *input, const struct datagram *datagrams, size_t count);

/* Opens and dispatches all batched records, after which their buffers may be reused. Sessions may end. */
void input_flush(struct frame_input *input);

#endif

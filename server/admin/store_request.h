/* A store request of the main thread, with a callback for its response. */
#ifndef THRONG_SERVER_ADMIN_STORE_REQUEST_H
#define THRONG_SERVER_ADMIN_STORE_REQUEST_H

#include "server/node/node.h"

struct store_request_slot;

/* `length` is that of the response, which is in the buffer that store_request_slot_send was given. */
typedef void store_response_fn(struct store_request_slot *slot, enum store_status status, size_t length);

/* Tracks one request at a time. It must not move until the loop has run after store_request_slot_close. */
struct store_request_slot {
    struct node *node;
    store_response_fn *on_response;
    uv_timer_t timer;
    uint64_t caller_id; /* of the request in flight, or 0 */
    unsigned poll_count;
};

void store_request_slot_init(struct store_request_slot *slot, uv_loop_t *loop, struct node *node,
                             store_response_fn *on_response);

/* Closes the slot's timer. A request in flight gets no callback. */
void store_request_slot_close(struct store_request_slot *slot);

/* Sends `request`, which is copied. The callback runs once, later. `response` must have the request's maximum response
 * size and outlive the node; it may be NULL for a kind whose response is empty. */
void store_request_slot_send(struct store_request_slot *slot, const struct store_request *request, uint8_t *response);

#endif

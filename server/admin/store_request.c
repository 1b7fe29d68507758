#include "server/admin/store_request.h"

enum { FAST_POLL_MS = 2, FAST_POLL_COUNT = 50, SLOW_POLL_MS = 20 };

static void poll_response(uv_timer_t *timer) {
    struct store_request_slot *slot = timer->data;
    struct store_operator_request pending;
    bool is_known = relay_find_store_request(slot->node->relay, slot->caller_id, &pending);
    if (is_known && !pending.has_response) {
        uv_timer_start(timer, poll_response, ++slot->poll_count < FAST_POLL_COUNT ? FAST_POLL_MS : SLOW_POLL_MS, 0);
        return;
    }
    slot->caller_id = 0;
    slot->on_response(slot, is_known ? pending.status : STORE_BUSY, pending.response_length);
}

void store_request_slot_init(struct store_request_slot *slot, uv_loop_t *loop, struct node *node,
                             store_response_fn *on_response) {
    *slot = (struct store_request_slot){.node = node, .on_response = on_response};
    uv_timer_init(loop, &slot->timer);
    slot->timer.data = slot;
}

void store_request_slot_close(struct store_request_slot *slot) {
    uv_close((uv_handle_t *)&slot->timer, NULL);
}

void store_request_slot_send(struct store_request_slot *slot, const struct store_request *request, uint8_t *response) {
    slot->caller_id = relay_begin_store_request(slot->node->relay, request, response);
    slot->poll_count = 0;
    uv_timer_start(&slot->timer, poll_response, FAST_POLL_MS, 0);
}

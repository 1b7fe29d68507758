#include "server/cluster/sync/ticket_exchange.h"

#include <sodium.h>

#include "server/identity/tickets.h"

enum { RESEND_INTERVAL_MS = 10000 };

void ticket_exchange_send_keys(struct ticket_exchange *exchange, struct peers *peers) {
    struct tickets *tickets = peers->context->config->tickets;
    uint64_t now_ms = context_now_ms(peers->context);
    if (tickets == NULL || (tickets->version == exchange->version && now_ms < exchange->next_send_ms))
        return;
    struct ticket_keys keys;
    uint8_t bytes[TICKET_KEYS_MAX_BYTES];
    *exchange = (struct ticket_exchange){tickets_copy_keys(tickets, &keys), now_ms + RESEND_INTERVAL_MS};
    const struct cluster_frame frame = {.kind = CLUSTER_FRAME_TICKET_KEYS,
                                        .length = (uint16_t)ticket_keys_pack(&keys, bytes)};
    PEERS_FOR_EACH (peer, peers) {
        uint8_t *body = keys.count > 0 ? peer_enqueue_required(peers, peer, &frame) : NULL;
        if (body != NULL)
            memcpy(body, bytes, frame.length);
    }
    sodium_memzero(&keys, sizeof keys);
    sodium_memzero(bytes, sizeof bytes);
}

void ticket_exchange_handle_frame(const struct peers *peers, const struct cluster_frame *frame) {
    struct ticket_keys keys;
    if (peers->context->config->tickets != NULL && ticket_keys_unpack(frame->body, frame->length, &keys))
        tickets_merge(peers->context->config->tickets, &keys, clock_wall_us());
    sodium_memzero(&keys, sizeof keys);
}

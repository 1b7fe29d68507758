#include "server/routing/pubsub/confirmations.h"

#include "server/routing/store/store_requests.h"
#include "server/session/emit.h"

enum { MAX_PENDING_BYTES = 4 << 20 };

/* A queued SUBSCRIBED response. `sequence` is the subscription's sequence number in the Bloom filter. */
struct confirmation {
    uint64_t caller_id, sequence;
    uint8_t response[roundup(SUBSCRIBED_BYTES, 16)];
};

bool confirmations_subscribe(struct router *router, const struct session_ref *from,
                             const struct subscribe_record *request, bool no_local) {
    struct block_queue *pending = &router->confirmations.pending;
    struct buffer_pool *pool = &router->context->pool;
    struct confirmation confirmation = {0};
    if (!fifo_share_try_charge(&router->confirmations.shares, pool,
                               link_get_quota_owner(router->sessions->transport, from->link), sizeof confirmation,
                               (struct resource_usage){pending->bytes, MAX_PENDING_BYTES / 2, MAX_PENDING_BYTES}))
        return false;
    struct store_client *client = store_client_find_or_add(&router->store_clients, from->index);
    uint8_t *destination =
        client != NULL ? block_queue_reserve(pending, pool, sizeof confirmation, ALLOC_BACKLOG) : NULL;
    if (destination == NULL)
        return false;
    client->outstanding_count++;
    subscribed_encode(request->id, fanout_subscribe(&router->fanout, from, request->filter, no_local),
                      confirmation.response);
    confirmation.caller_id = client->caller_id;
    confirmation.sequence = ++router->shared->bloom->last_sequence;
    memcpy(destination, &confirmation, sizeof confirmation);
    uv_async_send(&router->shared->routers[router->shared->worker_count]->context->wakeup);
    return true;
}

/* Sends the queued responses up to `confirmed_sequence`. Returns the queue bytes that they occupy. */
static size_t send_confirmed(struct router *router, uint64_t confirmed_sequence) {
    size_t bytes = 0;
    SEAL_BATCH(batch, router->sessions);
    for (const struct block *block = router->confirmations.pending.head; block != NULL; block = block->next)
        for (size_t offset = block->start; offset < block->end; offset += sizeof(struct confirmation)) {
            const struct confirmation *confirmation = (const void *)(block->bytes + offset);
            if (confirmation->sequence > confirmed_sequence)
                return bytes;
            store_requests_handle_response(
                router, &batch,
                &(struct store_response){.caller_id = confirmation->caller_id,
                                         .kind = STORE_SUBSCRIBE,
                                         .request_bytes = 1,
                                         .record_kind = FRAME_SUBSCRIBED,
                                         .body = {confirmation->response, SUBSCRIBED_BYTES}});
            bytes += sizeof *confirmation;
        }
    return bytes;
}

/* Removes `bytes` from the head of the queue and refunds their fair-share charges. */
static void remove_oldest(struct router *router, size_t bytes) {
    block_queue_consume(&router->confirmations.pending, &router->context->pool, bytes);
    fifo_share_trim(&router->confirmations.shares, &router->context->pool, router->confirmations.pending.bytes);
}

void confirmations_send(struct router *router) {
    if (router->confirmations.pending.bytes > 0)
        remove_oldest(router, send_confirmed(router, router->shared->bloom->confirmed_sequence));
}

void confirmations_destroy(struct router *router) {
    remove_oldest(router, router->confirmations.pending.bytes);
}

#include "server/routing/inbox.h"

#include "server/routing/deliver.h"
#include "server/routing/remote.h"
#include "server/routing/store/store_requests.h"
#include "server/store/packed.h"

enum { PREFETCH_DISTANCE = 8 };

static void prefetch_receiver(const struct router *router, struct block *block, size_t *offset) {
    const struct envelope *envelope = envelope_read_next(block, offset);
    if (envelope != NULL)
        session_prefetch(router->sessions, envelope->receiver);
}

/* Handles an envelope whose kind is an enum envelope_kind rather than a record kind. */
static void handle_control_envelope(struct router *router, const struct seal_batch *batch,
                                    const struct envelope *envelope) {
    struct sessions *sessions = batch->sessions;
    const void *body = envelope->body;
    struct session_ref to;
    if (envelope->kind == ENVELOPE_EVICT) {
        session_mark_due(sessions, envelope->receiver);
        return;
    }
    if (envelope->kind == ENVELOPE_STORE_RESPONSE) {
        struct store_response response;
        if (store_response_unpack((struct byte_span){body, envelope->length}, &response))
            store_requests_handle_response(router, batch, &response);
        return;
    }
    if (envelope->kind == ENVELOPE_PUBLICATION) {
        fanout_enqueue(&router->fanout, envelope->group, (struct byte_span){body, envelope->length}, envelope->flags);
        return;
    }
    if (!session_find_live(sessions, envelope->receiver, envelope_get_address(envelope), &to))
        return;
    if (envelope->kind == ENVELOPE_WHOIS_RESPONSE) {
        const struct whois_body *whois = body;
        emit_whois(sessions, &to, whois->hash, whois->name);
    } else if (envelope->kind == ENVELOPE_NOTICE && !to.is_control) {
        const struct notice_body *notice = body;
        emit_notice(sessions, &to, notice->destination, notice->id, notice->notice);
    }
}

/* Dispatches every envelope of `block`, and overwrites its flags with the resulting notice. Returns whether any message
 * was rejected. */
static bool dispatch_block(struct router *router, struct block *block) {
    bool has_rejections = false;
    size_t offset = 0, prefetch_offset = 0;
    SEAL_BATCH(batch, router->sessions);
    for (size_t i = 0; i < PREFETCH_DISTANCE; i++)
        prefetch_receiver(router, block, &prefetch_offset);
    for (struct envelope *envelope; (envelope = envelope_read_next(block, &offset)) != NULL;) {
        prefetch_receiver(router, block, &prefetch_offset);
        if (envelope->kind < FRAME_FIRST_SEALED) {
            handle_control_envelope(router, &batch, envelope);
            envelope->flags = NOTICE_NONE;
            continue;
        }
        struct delivery delivery = {.to = envelope_get_address(envelope),
                                    .receiver = envelope->receiver,
                                    .record = {envelope->body, envelope->length, envelope->kind, envelope->flags}};
        enum notice notice = deliver_record(router, &batch, &delivery);
        envelope->flags = kind_is_ack_or_decline(envelope->kind) ? NOTICE_NONE : (uint8_t)notice;
        has_rejections |= envelope->flags != NOTICE_NONE;
        router->context->stats.acks_dropped += kind_is_ack_or_decline(envelope->kind) && notice != NOTICE_NONE;
        router_start_latency_timer(router, 1, block->read_ns);
    }
    return has_rejections;
}

/* Notifies the senders of the rejected messages in the returned `block`. */
static void send_rejection_notices(struct router *router, struct block *block) {
    size_t offset = 0;
    for (const struct envelope *envelope; (envelope = envelope_read_next(block, &offset)) != NULL;) {
        if (envelope->flags == NOTICE_NONE)
            continue;
        deliver_count_rejection(router, envelope->kind, envelope->flags);
        struct session_ref sender;
        if (session_find_live(router->sessions, envelope->sender, address_parse(envelope->group, envelope->body),
                              &sender) &&
            !sender.is_control)
            emit_notice(router->sessions, &sender, envelope_get_address(envelope),
                        load_be32(envelope->body + MESSAGE_ID_OFFSET), envelope->flags);
    }
}

void inbox_drain(struct router *router) {
    for (struct block *block = worker_queue_dequeue_all(router), *next; block != NULL; block = next) {
        next = block->next;
        if (router->remote != NULL) {
            remote_dispatch_block(router, block);
        } else if (block->is_returned) {
            send_rejection_notices(router, block);
        } else if (dispatch_block(router, block)) {
            worker_queue_return_block(router, block);
            continue;
        }
        worker_queue_release_block(router, block);
    }
}

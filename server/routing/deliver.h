/* Next-hop selection for messages and acknowledgements. Only this module decides that a receiver is offline. */
#ifndef THRONG_SERVER_ROUTING_DELIVER_H
#define THRONG_SERVER_ROUTING_DELIVER_H

#include "server/routing/queue/worker_queue.h"
#include "server/session/emit.h"
#include "server/session/kinds.h"

/* A record in transit, with its destination and source. */
struct delivery {
    struct full_address to;
    uint32_t receiver; /* candidate local session for `to` (verified on delivery), or TABLE_NONE */
    union {
        uint32_t sender;     /* index of the sending session on this worker */
        uint32_t peering_id; /* on the cluster thread: the peering that the record arrived on */
    };
    struct outgoing_record record; /* its plaintext is borrowed, and starts with the sender's address */
    /* Non-NULL if the receiver may have requested sender names. The message is then forwarded as a NAMED_MESSAGE,
     * because the sender may disconnect before it arrives. The last hop strips the name if the receiver did not request
     * it. */
    const char *sender_name;
};

/* Returns the plaintext length, including the sender name suffix if there is one. */
static inline size_t delivery_get_length(const struct delivery *delivery) {
    return delivery->record.length + (delivery->sender_name != NULL ? strlen(delivery->sender_name) + 1 : 0);
}

/* Writes delivery_get_length bytes to `plaintext`: the record, then any sender name and its length byte. */
static inline void delivery_write_plaintext(const struct delivery *delivery, uint8_t *plaintext) {
    memcpy(plaintext, delivery->record.plaintext, delivery->record.length);
    if (UNLIKELY(delivery->sender_name != NULL)) {
        size_t length = strlen(delivery->sender_name);
        *(uint8_t *)mempcpy(plaintext + delivery->record.length, delivery->sender_name, length) = (uint8_t)length;
    }
}

/* Last hop for a record that needs rewriting: converts a DECLINE to a notice, or adds or strips the sender name.
 * Returns NOTICE_NONE or the reason for failure. */
enum notice deliver_rewritten_record(const struct seal_batch *batch, const struct session_ref *to,
                                     const struct delivery *delivery);

/* Copies `delivery` into an envelope for thread `worker`. Returns NOTICE_NONE, or NOTICE_BUSY if the queue rejects
 * it. */
static inline enum notice deliver_to_worker(struct router *router, unsigned worker, const struct delivery *delivery) {
    struct outgoing_record record = delivery->record;
    unsigned kind = delivery->sender_name != NULL ? FRAME_NAMED_MESSAGE : record.kind;
    struct envelope *envelope =
        worker_queue_try_enqueue_record(router, worker, kind, delivery->to, delivery_get_length(delivery),
                                        load_be64(record.plaintext + MESSAGE_NAME_OFFSET), delivery->sender);
    if (envelope == NULL)
        return NOTICE_BUSY;
    envelope->receiver = delivery->receiver;
    envelope->sender = delivery->sender;
    envelope->flags = record.flags;
    delivery_write_plaintext(delivery, envelope->body);
    return NOTICE_NONE;
}

/* Forwards `delivery` by one hop: to the receiver's send queue, the receiver's worker, or the cluster thread. Each
 * thread on the path calls this function. Returns NOTICE_NONE, or the notice for the sender. */
static inline enum notice deliver_record(struct router *router, const struct seal_batch *batch,
                                         const struct delivery *delivery) {
    struct context *context = router->context;
    bool may_be_remote = delivery->receiver == TABLE_NONE && router->shared->has_cluster;
    unsigned worker = may_be_remote                      ? router->shared->worker_count
                      : delivery->receiver == TABLE_NONE ? context->worker_index
                                                         : session_get_worker(router->sessions, delivery->receiver);
    if (worker != context->worker_index)
        return deliver_to_worker(router, worker, delivery);
    struct session_ref to;
    if (!session_find_by_address(router->sessions, delivery->receiver, delivery->to, &to))
        return NOTICE_OFFLINE;
    unsigned kind = delivery->record.kind;
    enum notice notice = UNLIKELY(delivery->sender_name != NULL || kind == FRAME_NAMED_MESSAGE || kind == FRAME_DECLINE)
                             ? deliver_rewritten_record(batch, &to, delivery)
                             : emit_relayed(batch, &to, delivery->record);
    if (notice == NOTICE_NONE)
        ++*(kind_is_ack_or_decline(kind) ? &context->stats.acks_relayed : &context->stats.messages_relayed);
    return notice == EMIT_ASLEEP ? NOTICE_OFFLINE : notice;
}

/* Counts a rejected record of `kind`. Returns whether the sender gets a notice: false for an acknowledgement or
 * decline. */
static inline bool deliver_count_rejection(struct router *router, unsigned kind, enum notice notice) {
    if (kind_is_ack_or_decline(kind))
        router->context->stats.acks_dropped++;
    else
        router->context->stats.messages_refused[notice]++;
    return !kind_is_ack_or_decline(kind);
}

#endif

#include "server/cluster/control_channel.h"

#include <stdlib.h>

enum { MAX_INCOMING_MESSAGES = 1024 };
static_assert((int)CLUSTER_MAX_PEERS == (int)MAX_PEERS, "the list of peering ids must hold every peer");

void control_channel_init(struct control_channel *channel, struct peers *peers, enum cluster_frame_kind kind) {
    channel->peers = peers;
    channel->kind = kind;
    pthread_mutex_init(&channel->lock, NULL);
    STAILQ_INIT(&channel->incoming);
    STAILQ_INIT(&channel->outgoing);
}

static struct control_message *dequeue_message(struct control_channel *channel, struct control_messages *queue) {
    pthread_mutex_lock(&channel->lock);
    struct control_message *message = STAILQ_FIRST(queue);
    if (message != NULL) {
        STAILQ_REMOVE_HEAD(queue, next);
        channel->incoming_count -= queue == &channel->incoming;
    }
    pthread_mutex_unlock(&channel->lock);
    return message;
}

void control_channel_destroy(struct control_channel *channel) {
    STAILQ_CONCAT(&channel->incoming, &channel->outgoing);
    for (struct control_message *message; (message = dequeue_message(channel, &channel->incoming)) != NULL;)
        free(message);
    pthread_mutex_destroy(&channel->lock);
}

/* Copies a message to the incoming queue and signals the listener. Without a listener, queue space or memory, the
 * message is dropped and its command times out. */
static void enqueue_incoming(struct control_channel *channel, const struct control_message *header,
                             const uint8_t *bytes) {
    pthread_mutex_lock(&channel->lock);
    bool is_accepting = channel->listener != NULL && channel->incoming_count < MAX_INCOMING_MESSAGES;
    struct control_message *message = is_accepting ? malloc(sizeof *message + header->length) : NULL;
    if (message != NULL) {
        *message = *header;
        if (bytes != NULL)
            memcpy(message->bytes, bytes, header->length);
        STAILQ_INSERT_TAIL(&channel->incoming, message, next);
        channel->incoming_count++;
        uv_async_send(channel->listener);
    }
    pthread_mutex_unlock(&channel->lock);
}

static void set_peering_id(struct control_channel *channel, const struct peer *peer, uint32_t peering_id) {
    pthread_mutex_lock(&channel->lock);
    channel->peering_ids[peer_get_slot(channel->peers, peer)] = peering_id;
    pthread_mutex_unlock(&channel->lock);
}

void control_channel_on_peer_connected(struct control_channel *channel, const struct peer *peer) {
    set_peering_id(channel, peer, peer->peering_id);
}

void control_channel_on_peer_disconnected(struct control_channel *channel, const struct peer *peer) {
    set_peering_id(channel, peer, 0);
    enqueue_incoming(channel, &(struct control_message){.peering_id = peer->peering_id, .signal = CONTROL_NODE_LOST},
                     NULL);
}

void control_channel_handle_frame(struct control_channel *channel, const struct peer *from,
                                  const struct cluster_frame *frame) {
    if (frame->length >= CLUSTER_FRAME_TOKEN_BYTES && frame->flags < CONTROL_NODE_LOST)
        enqueue_incoming(channel,
                         &(struct control_message){.peering_id = from->peering_id,
                                                   .token = load_be32(frame->body),
                                                   .signal = frame->flags,
                                                   .length = frame->length - (size_t)CLUSTER_FRAME_TOKEN_BYTES},
                         frame->body + CLUSTER_FRAME_TOKEN_BYTES);
}

static void send_frame(struct control_channel *channel, const struct control_message *message) {
    struct peer *to = peers_find(channel->peers, message->peering_id);
    if (to == NULL) {
        enqueue_incoming(
            channel, &(struct control_message){.peering_id = message->peering_id, .signal = CONTROL_NODE_LOST}, NULL);
        return;
    }
    const struct cluster_frame frame = {.kind = (uint8_t)channel->kind,
                                        .flags = (uint8_t)message->signal,
                                        .length = (uint16_t)(CLUSTER_FRAME_TOKEN_BYTES + message->length)};
    uint8_t *body = peer_enqueue_required(channel->peers, to, &frame);
    if (body != NULL) {
        store_be32(body, message->token);
        memcpy(body + CLUSTER_FRAME_TOKEN_BYTES, message->bytes, message->length);
    }
}

void control_channel_flush(struct control_channel *channel) {
    if (!channel->has_outgoing)
        return;
    channel->has_outgoing = false;
    for (struct control_message *message; (message = dequeue_message(channel, &channel->outgoing)) != NULL;
         free(message))
        send_frame(channel, message);
}

void control_channel_set_listener(struct control_channel *channel, uv_async_t *listener) {
    pthread_mutex_lock(&channel->lock);
    channel->listener = listener;
    pthread_mutex_unlock(&channel->lock);
}

void control_channel_send(struct control_channel *channel, struct control_message *message) {
    pthread_mutex_lock(&channel->lock);
    STAILQ_INSERT_TAIL(&channel->outgoing, message, next);
    pthread_mutex_unlock(&channel->lock);
    channel->has_outgoing = true;
    uv_async_send(&channel->peers->context->wakeup);
}

struct control_message *control_channel_receive(struct control_channel *channel) {
    return dequeue_message(channel, &channel->incoming);
}

size_t control_channel_list_peers(struct control_channel *channel, uint32_t peering_ids[CLUSTER_MAX_PEERS]) {
    size_t count = 0;
    pthread_mutex_lock(&channel->lock);
    for (size_t slot = 0; slot < MAX_PEERS; slot++)
        if (channel->peering_ids[slot] != 0)
            peering_ids[count++] = channel->peering_ids[slot];
    pthread_mutex_unlock(&channel->lock);
    return count;
}

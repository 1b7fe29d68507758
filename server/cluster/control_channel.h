/* Carries control messages between this node's main thread and the streams to other nodes. */
#ifndef THRONG_SERVER_CLUSTER_CONTROL_CHANNEL_H
#define THRONG_SERVER_CLUSTER_CONTROL_CHANNEL_H

#include <stdatomic.h>

#include "server/cluster/control_message.h"
#include "server/cluster/transport/peers.h"

struct control_channel {
    struct peers *peers;
    enum cluster_frame_kind kind; /* CLUSTER_FRAME_CONTROL or CLUSTER_FRAME_RENEWALS */
    atomic_bool has_outgoing;
    pthread_mutex_t lock; /* protects the following fields */
    STAILQ_HEAD(control_messages, control_message) incoming, outgoing;
    size_t incoming_count;
    uv_async_t *listener;
    uint32_t peering_ids[MAX_PEERS]; /* by peer slot; 0 if unused */
};

/* Initializes a zeroed `channel` that sends frames of `kind`. */
void control_channel_init(struct control_channel *channel, struct peers *peers, enum cluster_frame_kind kind);

/* Frees all queued messages. */
void control_channel_destroy(struct control_channel *channel);

/* Adds `peer` to the list of peering ids. Cluster thread. */
void control_channel_on_peer_connected(struct control_channel *channel, const struct peer *peer);

/* Removes `peer` from the list, and enqueues CONTROL_NODE_LOST for the main thread. Cluster thread. */
void control_channel_on_peer_disconnected(struct control_channel *channel, const struct peer *peer);

/* Enqueues the message in `frame` for the main thread. Cluster thread. */
void control_channel_handle_frame(struct control_channel *channel, const struct peer *from,
                                  const struct cluster_frame *frame);

/* Sends the outgoing messages. Call once per loop iteration on the cluster thread. */
void control_channel_flush(struct control_channel *channel);

/* Implements cluster_listen_for_control. Main thread. */
void control_channel_set_listener(struct control_channel *channel, uv_async_t *listener);

/* Implements cluster_send_control; takes ownership of `message`. Main thread. */
void control_channel_send(struct control_channel *channel, struct control_message *message);

/* Implements cluster_receive_control; the caller frees the result. Main thread. */
struct control_message *control_channel_receive(struct control_channel *channel);

/* Implements cluster_list_peers. Main thread. */
size_t control_channel_list_peers(struct control_channel *channel, uint32_t peering_ids[CLUSTER_MAX_PEERS]);

#endif

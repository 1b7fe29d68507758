/* Messages between the main threads of two nodes, by which a command on one queries the other's control socket. The
 * response is sent in chunks, and the requester pulls each chunk. */
#ifndef THRONG_SERVER_CLUSTER_CONTROL_MESSAGE_H
#define THRONG_SERVER_CLUSTER_CONTROL_MESSAGE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

enum { CONTROL_CHUNK_BYTES = 32 << 10, CLUSTER_MAX_PEERS = 64 };

/* Each channel has its own queues and listener. */
enum cluster_channel { CLUSTER_CHANNEL_COMMANDS, CLUSTER_CHANNEL_RENEWALS, CLUSTER_CHANNEL_COUNT };

/* The values are part of the wire format between nodes. */
enum control_signal {
    /* From the requesting node. */
    CONTROL_OPEN, /* carries the request */
    CONTROL_NEXT_CHUNK,
    CONTROL_CANCEL,
    /* From the responding node. */
    CONTROL_CHUNK,
    CONTROL_END,
    /* From the local cluster thread; has no token. */
    CONTROL_NODE_LOST,
};

/* A control message, allocated with malloc. */
struct control_message {
    STAILQ_ENTRY(control_message) next;
    uint32_t peering_id; /* identifies the other node */
    uint32_t token;      /* request id, chosen by the requester */
    enum control_signal signal;
    size_t length;
    uint8_t bytes[];
};

#endif

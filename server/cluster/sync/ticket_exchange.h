/* Each node sends all its ticket keys to every peer: on connecting, when the keys change, and periodically for a node
 * that had tickets disabled. Merging the sets needs no further consensus; see identity/ticket_keys.h. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_TICKET_EXCHANGE_H
#define THRONG_SERVER_CLUSTER_SYNC_TICKET_EXCHANGE_H

#include "server/cluster/transport/peers.h"

/* Zero-initialize it. */
struct ticket_exchange {
    uint32_t version; /* of the keys that were last sent */
    uint64_t next_send_ms;
};

/* Makes the next ticket_exchange_send_keys send the keys. */
static inline void ticket_exchange_on_peer_connected(struct ticket_exchange *exchange) {
    exchange->next_send_ms = 0;
}

/* Sends the keys to all peers if they have changed or the resend interval has elapsed. */
void ticket_exchange_send_keys(struct ticket_exchange *exchange, struct peers *peers);

/* Merges the keys in a CLUSTER_FRAME_TICKET_KEYS into the local set. */
void ticket_exchange_handle_frame(const struct peers *peers, const struct cluster_frame *frame);

#endif

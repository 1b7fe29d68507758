/* Address claims between nodes: the newest session owns an address, on whichever node it is. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_CLAIMS_H
#define THRONG_SERVER_CLUSTER_SYNC_CLAIMS_H

#include "server/cluster/sync/lookup.h"

/* Sends `claim` to every peer, or if it is a re-announcement, to the peerings after claim->after_peering_id. */
void claims_send(struct peers *peers, const struct remote_claim *claim);

/* Handles a CLUSTER_FRAME_CLAIM or CLUSTER_FRAME_EXISTING_CLAIM from `from`, and evicts older local sessions. */
void claims_handle_frame(struct lookup *lookup, struct peer *from, const struct cluster_frame *frame);

#endif

/* Determines which node serves the store. Each serving node advertises a store id in its packets. Two nodes with the
 * same id mean that one store has moved: to a restarted node, or to another node that shares it in PostgreSQL. The node
 * that began serving later takes precedence. */
#ifndef THRONG_SERVER_CLUSTER_SYNC_STORE_NODES_H
#define THRONG_SERVER_CLUSTER_SYNC_STORE_NODES_H

#include "server/cluster/transport/peers.h"

/* Returns the id of the store file in `directory`, which only one running node can have, or 0 on error. */
uint64_t store_nodes_get_file_id(const char *directory);

/* Returns whether `peer` advertises a store that has since moved to another node. */
bool store_nodes_has_moved(struct peers *peers, const struct peer *peer);

/* Returns the number of peers that serve a store, and sets `*store_node` to one of them if there is any. */
unsigned store_nodes_count_remote(struct peers *peers, struct peer **store_node);

#endif

/* Forwards store requests and responses between the store node and the other nodes. */
#ifndef THRONG_SERVER_CLUSTER_REMOTE_STORE_H
#define THRONG_SERVER_CLUSTER_REMOTE_STORE_H

#include "server/cluster/transport/peers.h"
#include "server/memory/table.h"

struct remote_store {
    struct peers *peers;
    struct slot_table requests; /* requests that await another node's response */
    struct fifo_share deferred_shares;
    struct block_queue deferred; /* requests buffered while a store node is expected (discovery or failover) */
    uint64_t expected_until_ms;
    uint64_t file_id;          /* see store_nodes_get_file_id */
    uint32_t store_peering_id; /* the node that has the local clients' requests and consumers, or 0 */
};

/* Initializes a zeroed `store` for the relay in `directory`. Returns false if allocation fails; call
 * remote_store_destroy even then. */
bool remote_store_init(struct remote_store *store, struct peers *peers, const char *directory);

/* Frees the table of outstanding requests. */
void remote_store_destroy(struct remote_store *store);

/* Forwards the `packed` request of the local client `from` to the store node, defers it, or responds with an error. */
void remote_store_send_request(struct remote_store *store, struct full_address from, struct byte_span packed);

/* Handles a CLUSTER_FRAME_STORE_RESPONSE from `from`, and forwards it to the requesting worker. */
void remote_store_handle_response(struct remote_store *store, struct peer *from, const struct cluster_frame *frame);

/* On the store node: enqueues the CLUSTER_FRAME_STORE_REQUEST from `from` for the local store, or rejects it. */
void remote_store_handle_request(struct remote_store *store, struct peer *from, const struct cluster_frame *frame);

/* On the store node: sends `response` to the node that made the request. If its stream is full, sends STORE_BUSY
 * instead. */
void remote_store_send_response(struct remote_store *store, const struct store_response *response);

/* Fails the requests outstanding at `peer` with STORE_NODE_LOST, and ends its consumers in the local store. */
void remote_store_on_peer_disconnected(struct remote_store *store, const struct peer *peer);

/* Returns the store fields of the status that this node advertises. */
struct node_status remote_store_get_status(const struct remote_store *store);

/* Counts the store nodes, follows a failover, and flushes the deferred requests when possible. Call once per loop
 * iteration. */
void remote_store_update_routing(struct remote_store *store);

#endif

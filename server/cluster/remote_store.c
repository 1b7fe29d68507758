#include "server/cluster/remote_store.h"

#include "server/base/log.h"
#include "server/cluster/sync/store_nodes.h"
#include "server/store/packed.h"

enum { MAX_REQUEST_BITS = 20, MAX_DEFERRED_BYTES = 16 << 20 };
enum { FAILOVER_TIMEOUT_MS = 2000 }; /* time allowed for another node to take over a shared store */

/* A request outstanding at another node. Its table index is the token that the response echoes. */
struct outstanding_request {
    uint64_t caller_id;
    uint32_t peering_id; /* of the store node; 0 in a free slot */
    uint8_t kind, record, rejection_length;
    uint8_t rejection[STORE_INLINE_RESPONSE_BYTES]; /* precomputed response for when the store node is lost */
};

/* An entry of remote_store.deferred. */
struct deferred_request {
    struct full_address from;
    size_t length;
    uint8_t packed[];
};

static size_t get_deferred_size(size_t length) {
    return sizeof(struct deferred_request) + roundup(length, alignof(struct deferred_request));
}

bool remote_store_init(struct remote_store *store, struct peers *peers, const char *directory) {
    store->peers = peers;
    store->file_id = store_nodes_get_file_id(directory);
    return table_init(&store->requests, 0, MAX_REQUEST_BITS, &(size_t){sizeof(struct outstanding_request)}, 1);
}

void remote_store_destroy(struct remote_store *store) {
    table_destroy(&store->requests);
}

/* ---- Requests from local clients ---- */

static void reject_request(struct remote_store *store, const struct store_request *request, enum store_status status) {
    uint8_t buffer[STORE_INLINE_RESPONSE_BYTES];
    struct store_response rejection = store_make_rejection(request, status, buffer);
    remote_send_store_response(store->peers->router, &rejection);
}

static bool send_request_frame(struct remote_store *store, struct peer *to, const struct store_request *request,
                               uint32_t token) {
    size_t length = CLUSTER_FRAME_TOKEN_BYTES + store_request_get_packed_size(request);
    const struct cluster_frame frame = {
        {request->group, request->sender, request->port}, CLUSTER_FRAME_STORE_REQUEST, 0, (uint16_t)length, NULL};
    uint8_t *body =
        request->kind == STORE_END_CONSUMER
            ? peer_enqueue_required(store->peers, to, &frame)
            : peer_try_enqueue(store->peers, to, &frame, (struct quota_owner){request->group, request->sender});
    if (body == NULL)
        return false;
    store_be32(body, token);
    store_request_pack(request, body + CLUSTER_FRAME_TOKEN_BYTES);
    return true;
}

/* Enqueues a request that was deferred until this node took over the store. A consumer would be bound to the cluster
 * thread's request queue instead of its worker's, so its request fails with STORE_NODE_LOST and the client retries. */
static enum store_status enqueue_locally(struct remote_store *store, const struct store_request *request) {
    bool is_consumer_request = request->kind == STORE_READ_MAIL || request->kind == STORE_SETTLE_MAIL;
    return is_consumer_request ? STORE_NODE_LOST : remote_enqueue_store_request(store->peers->router, request);
}

/* Sends `request` to the single store node, which may be this one. Returns STORE_OK if a response will follow. */
static enum store_status dispatch_request(struct remote_store *store, const struct store_request *request) {
    if (store->peers->status.has_store)
        return remote_is_store_local(store->peers->router) ? STORE_NO_NODE : enqueue_locally(store, request);
    struct peer *store_node = NULL;
    unsigned store_node_count = store_nodes_count_remote(store->peers, &store_node);
    if (store_node_count != 1)
        return store_node_count == 0 ? STORE_NO_NODE : STORE_TWO_NODES;
    uint32_t token = table_alloc_slot(&store->requests, 0, ALLOC_BACKLOG);
    if (token == TABLE_NONE)
        return STORE_BUSY;
    if (!send_request_frame(store, store_node, request, token)) {
        table_free_slot(&store->requests, token);
        return STORE_BUSY;
    }
    struct outstanding_request *outstanding = table_get_slot(&store->requests, token);
    struct store_response rejection = store_make_rejection(request, STORE_NODE_LOST, outstanding->rejection);
    outstanding->caller_id = request->caller_id;
    outstanding->peering_id = store_node->peering_id;
    outstanding->kind = (uint8_t)request->kind;
    outstanding->record = rejection.record_kind;
    outstanding->rejection_length = (uint8_t)rejection.body.length;
    return STORE_OK;
}

/* Dispatches `request`, and rejects it on failure. Ending a consumer needs no response, and is sent to every peer that
 * has a store. */
static void forward_request(struct remote_store *store, const struct store_request *request) {
    if (request->kind == STORE_END_CONSUMER) {
        PEERS_FOR_EACH (peer, store->peers)
            if (peer->has_store)
                send_request_frame(store, peer, request, TABLE_NONE);
        return;
    }
    enum store_status status = dispatch_request(store, request);
    if (status != STORE_OK)
        reject_request(store, request, status);
}

static bool unpack_request(struct full_address from, struct byte_span packed, struct store_request *request) {
    if (!store_request_unpack(packed, request))
        return false;
    request->group = from.group;
    request->sender = from.name;
    request->port = from.port;
    return true;
}

/* Returns whether there is no store node but one is expected: during peer discovery or a failover. */
static bool should_defer(struct remote_store *store) {
    struct peers *peers = store->peers;
    return (!peers_is_discovery_complete(peers) ||
            (!peers->has_left && context_now_ms(peers->context) < store->expected_until_ms)) &&
           !peers->status.has_store && store_nodes_count_remote(peers, &(struct peer *){NULL}) == 0;
}

void remote_store_send_request(struct remote_store *store, struct full_address from, struct byte_span packed) {
    struct store_request request;
    if (!unpack_request(from, packed, &request))
        return;
    if (store->deferred.bytes == 0 && !should_defer(store)) {
        forward_request(store, &request);
        return;
    }
    struct resource_usage usage = {store->deferred.bytes, MAX_DEFERRED_BYTES / 2, MAX_DEFERRED_BYTES};
    void *buffer = request.kind == STORE_END_CONSUMER ||
                           fifo_share_try_charge(&store->deferred_shares, &store->peers->context->pool,
                                                 (struct quota_owner){from.group, from.name},
                                                 get_deferred_size(packed.length), usage)
                       ? block_queue_reserve(&store->deferred, &store->peers->context->pool,
                                             get_deferred_size(packed.length), ALLOC_BACKLOG)
                       : NULL;
    struct deferred_request *deferred = buffer;
    if (deferred == NULL) {
        reject_request(store, &request, STORE_BUSY);
        return;
    }
    *deferred = (struct deferred_request){from, packed.length};
    memcpy(deferred->packed, packed.data, packed.length);
}

/* Fills in `response` from the outstanding request `token`, forwards it to the worker, and frees the request. */
static void complete_request(struct remote_store *store, uint32_t token, struct store_response response) {
    struct outstanding_request *outstanding = table_get_slot(&store->requests, token);
    response.caller_id = outstanding->caller_id;
    response.kind = outstanding->kind;
    response.record_kind = outstanding->record;
    response.request_bytes = 1;
    remote_send_store_response(store->peers->router, &response);
    outstanding->peering_id = 0;
    table_free_slot(&store->requests, token);
}

static void fail_request(struct remote_store *store, uint32_t token, enum store_status status) {
    const struct outstanding_request *outstanding = table_get_slot(&store->requests, token);
    complete_request(store, token,
                     (struct store_response){.status = status,
                                             .has_consumer = true,
                                             .body = {outstanding->rejection, outstanding->rejection_length}});
}

void remote_store_handle_response(struct remote_store *store, struct peer *from, const struct cluster_frame *frame) {
    if (frame->length < CLUSTER_FRAME_TOKEN_BYTES)
        return;
    uint32_t token = load_be32(frame->body);
    struct store_response response = {
        .body = {frame->body + CLUSTER_FRAME_TOKEN_BYTES, frame->length - (size_t)CLUSTER_FRAME_TOKEN_BYTES}};
    if (!store_response_unpack(response.body, &response))
        return;
    const struct outstanding_request *outstanding =
        table_is_slot_mapped(&store->requests, token) ? table_get_slot(&store->requests, token) : NULL;
    if (response.request_bytes == 0) {
        if (from->peering_id == store->store_peering_id)
            remote_send_store_response(store->peers->router, &response);
    } else if (outstanding != NULL && outstanding->peering_id == from->peering_id &&
               response.status == STORE_NODE_TOO_OLD) {
        fail_request(store, token, response.status);
    } else if (outstanding != NULL && outstanding->peering_id == from->peering_id) {
        complete_request(store, token, response);
    }
}

static void fail_peer_requests(struct remote_store *store, uint32_t peering_id) {
    for (uint32_t token = 0; (token = table_find_next(&store->requests, token)) != TABLE_NONE; token++)
        if (((const struct outstanding_request *)table_get_slot(&store->requests, token))->peering_id == peering_id)
            fail_request(store, token, STORE_NODE_LOST);
}

void remote_store_on_peer_disconnected(struct remote_store *store, const struct peer *peer) {
    fail_peer_requests(store, peer->peering_id);
    remote_enqueue_store_request(store->peers->router, &(struct store_request){.kind = STORE_END_CONSUMER,
                                                                               .flags = END_CONSUMERS_OF_ORIGIN,
                                                                               .origin = peer->peering_id});
}

/* ---- Requests from other nodes ---- */

/* Enqueues `response` for `to`. A long response is subject to the stream's limit like a message. Returns false if it is
 * rejected. */
static bool send_response_frame(struct remote_store *store, struct peer *to, const struct store_response *response) {
    size_t length = CLUSTER_FRAME_TOKEN_BYTES + store_response_get_packed_size(response);
    const struct cluster_frame frame = {.kind = CLUSTER_FRAME_STORE_RESPONSE, .length = (uint16_t)length};
    uint8_t *body =
        response->body.length > STORE_INLINE_RESPONSE_BYTES
            ? peer_try_enqueue(store->peers, to, &frame, (struct quota_owner){response->group, response->sender})
            : peer_enqueue_required(store->peers, to, &frame);
    if (body == NULL)
        return false;
    store_be32(body, response->tag);
    store_response_pack(response, body + CLUSTER_FRAME_TOKEN_BYTES);
    return true;
}

void remote_store_send_response(struct remote_store *store, const struct store_response *response) {
    if (response->origin == 0) { /* see enqueue_locally */
        remote_send_store_response(store->peers->router, response);
        return;
    }
    struct peer *to = peers_find(store->peers, response->origin);
    if (to == NULL || response->kind == STORE_END_CONSUMER || send_response_frame(store, to, response))
        return;
    uint8_t plaintext[STORE_RESPONSE_HEADER_BYTES];
    struct kv_response kv_response;
    struct store_response busy_response = *response;
    busy_response.record_kind = 0;
    busy_response.status = STORE_BUSY;
    busy_response.body = (struct byte_span){plaintext, 0};
    if (response->kind == STORE_VALUES && kv_response_decode(response->body.data, response->body.length, &kv_response))
        busy_response.body.length = kv_response_encode(
            &(struct kv_response){.id = kv_response.id, .status = STORE_BUSY, .changed = kv_response.changed},
            plaintext);
    send_response_frame(store, to, &busy_response);
}

void remote_store_handle_request(struct remote_store *store, struct peer *from, const struct cluster_frame *frame) {
    struct store_request request;
    uint8_t buffer[STORE_INLINE_RESPONSE_BYTES];
    if (frame->length < CLUSTER_FRAME_TOKEN_BYTES ||
        !unpack_request(frame->address,
                        (struct byte_span){frame->body + CLUSTER_FRAME_TOKEN_BYTES,
                                           frame->length - (size_t)CLUSTER_FRAME_TOKEN_BYTES},
                        &request))
        return;
    request.origin = from->peering_id;
    request.tag = load_be32(frame->body);
    struct store_response rejection = {.origin = request.origin,
                                       .tag = request.tag,
                                       .kind = request.kind,
                                       .request_bytes = 1,
                                       .status = STORE_NODE_TOO_OLD};
    if (request.kind < STORE_KIND_END) {
        enum store_status status = remote_enqueue_store_request(store->peers->router, &request);
        if (status == STORE_OK)
            return;
        rejection = store_make_rejection(&request, status, buffer);
    }
    remote_store_send_response(store, &rejection);
}

/* ---- Store failover ---- */

struct node_status remote_store_get_status(const struct remote_store *store) {
    const struct settings *settings = context_get_settings(store->peers->context);
    bool is_shared = settings_use_postgres(settings);
    uint64_t id = is_shared ? remote_get_shared_store_id(store->peers->router) : store->file_id;
    bool has_store = settings_should_open_store(settings) && (!is_shared || id != 0);
    return (struct node_status){.store_id = has_store ? id & PACKET_STORE_ID_MASK : 0, .has_store = has_store};
}

/* Updates store_peering_id; `only_node` is the single remote store node, or NULL. A node that only stops serving still
 * responds to its outstanding requests. One that the store has moved from may have crashed, so its requests are
 * failed. */
static void track_store_node(struct remote_store *store, const struct peer *only_node) {
    struct peers *peers = store->peers;
    const struct peer *previous_node = peers_find(peers, store->store_peering_id);
    bool has_moved = previous_node != NULL && store_nodes_has_moved(peers, previous_node);
    if (store->store_peering_id != 0 && (previous_node == NULL || !previous_node->has_store || has_moved)) {
        if (has_moved)
            fail_peer_requests(store, store->store_peering_id);
        remote_report_store_lost(peers->router);
        store->store_peering_id = 0;
    }
    if (only_node != NULL)
        store->store_peering_id = only_node->peering_id;
}

static void flush_deferred_requests(struct remote_store *store) {
    for (struct block *block = store->deferred.head; block != NULL; block = block->next) {
        for (size_t offset = 0; offset < block->end;) {
            const struct deferred_request *deferred = (const void *)(block->bytes + offset);
            struct store_request request;
            if (unpack_request(deferred->from, (struct byte_span){deferred->packed, deferred->length}, &request))
                forward_request(store, &request);
            offset += get_deferred_size(deferred->length);
        }
    }
    block_queue_consume(&store->deferred, &store->peers->context->pool, store->deferred.bytes);
    fifo_share_trim(&store->deferred_shares, &store->peers->context->pool, 0);
}

void remote_store_update_routing(struct remote_store *store) {
    struct peers *peers = store->peers;
    struct context *context = peers->context;
    struct peer *other = NULL;
    unsigned remote_count = store_nodes_count_remote(peers, &other),
             store_node_count = remote_count + peers->status.has_store;
    track_store_node(store, remote_count == 1 ? other : NULL);
    if (store_node_count > 1 && context->stats.backplane_store_nodes <= 1)
        log_rate_limited("store nodes",
                         "two nodes keep a store, so neither is used; set backplane.store on one node only, "
                         "or give all the same store.url");
    if (store_node_count != context->stats.backplane_store_nodes)
        remote_set_store_conflict(peers->router, store_node_count > 1);
    if (store_node_count > 0 && settings_use_postgres(context_get_settings(context)))
        store->expected_until_ms = context_now_ms(context) + FAILOVER_TIMEOUT_MS;
    context->stats.backplane_store_nodes = store_node_count;
    if (store->deferred.bytes > 0 && !should_defer(store))
        flush_deferred_requests(store);
    if (peers->status.has_store != remote_is_store_local(peers->router))
        remote_set_store_local(peers->router, peers->status.has_store);
}

/* The interface between server/cluster/ and the relay. It runs on the cluster thread, which has a router and no
 * clients. The handlers pass outbound traffic to the cluster, and the functions accept inbound traffic from other
 * nodes. Each function acquires the locks that it needs. A peering is one uninterrupted connection to another node;
 * peering ids start at 1. */
#ifndef THRONG_SERVER_ROUTING_REMOTE_H
#define THRONG_SERVER_ROUTING_REMOTE_H

#include "proto/wire/name.h"
#include "server/context/context.h"
#include "server/identity/address.h"
#include "server/identity/presence.h"
#include "server/identity/subscription_bloom_filter.h"
#include "server/store/store.h"

enum { REMOTE_CLAIM_MAX_PORTS = 128, REMOTE_MAX_BATCH_MESSAGES = 256 };

enum {
    REMOTE_REQUEST_HEADROOM_BYTES = 16
}; /* what the cluster may add to a packed request, which must then fit 65,535 bytes */

struct router;

/* A message (with or without a sender name), an acknowledgement or a decline. `plaintext` starts with the sender's
 * address. */
struct remote_message {
    struct full_address to;
    const uint8_t *plaintext;
    uint16_t length;
    uint8_t kind, flags;
};

/* A local session that awaits a response. The response is dropped if the session has ended. */
struct remote_requester {
    struct full_address address;
    uint32_t session;
};

/* A claim of `count` consecutive ports from address `first`, made at `time_us` (wall clock). */
struct remote_claim {
    struct full_address first;
    uint32_t count; /* number of ports */
    uint64_t time_us;
    bool is_new;
    uint32_t after_peering_id; /* unless `is_new`, the claim is sent only to peerings with a higher id */
};

/* A publication for live subscribers. */
struct remote_publication {
    struct full_address publisher;
    uint8_t flags;
    struct byte_span plaintext;
};

/* The callbacks that the relay invokes on the cluster thread. */
struct remote_handlers {
    struct subscription_bloom_filter *bloom;             /* the workers add their live subscriptions to it */
    void *cluster;                                       /* the first argument of each handler */
    void (*on_attach)(void *cluster, struct router *to); /* called once, before any thread starts */

    void (*on_message)(void *cluster,
                       const struct remote_message *message); /* for a message whose destination has no local session */
    void (*on_whois)(void *cluster, struct remote_requester requester, uint64_t hash);
    void (*on_publication)(void *cluster, const struct remote_publication *publication);
    void (*on_claim)(void *cluster, const struct remote_claim *claim);
    void (*on_store_request)(void *cluster, struct full_address from, struct byte_span packed); /* see store/packed.h */

    /* Reports a message that remote_deliver_messages could not deliver. */
    void (*on_rejected)(void *cluster, uint32_t peering_id, const struct remote_message *message, enum notice notice);
    /* Reports the response to a request from remote_enqueue_store_request. */
    void (*on_store_response)(void *cluster, const struct store_response *response);

    /* Ends a loop iteration. `is_tick` is set about 40 times a second. Returns whether more work is ready. */
    bool (*on_iteration_end)(void *cluster, bool is_tick);
};

/* Returns the cluster thread's context. */
struct context *remote_get_context(const struct router *router);

/* Returns a keyed hash of `address`, which clients cannot predict. */
uint64_t remote_hash_address(const struct router *router, struct full_address address);

/* Returns the id for a new peering. The workers then re-announce every address that they own. */
uint32_t remote_alloc_peering_id(struct router *router);

/* Delivers `count` (at most REMOTE_MAX_BATCH_MESSAGES) `messages` from another node to local clients. Failures are
 * reported through on_rejected. */
void remote_deliver_messages(struct router *router, uint32_t peering_id, const struct remote_message *messages,
                             size_t count);

/* Sends `notice` to the local sender of the rejected `message`. Reads only the first MESSAGE_PREFIX_BYTES of its
 * plaintext. */
void remote_reject_message(struct router *router, const struct remote_message *message, enum notice notice);

/* Notifies the local sender of `message` that no node owns the destination address. */
void remote_report_not_found(struct router *router, const struct remote_message *message);

/* Returns whether a local session owns `address`. Sets `name` to the name's text if any local session has that name,
 * otherwise to "". */
bool remote_find_address(struct router *router, struct full_address address, char name[NAME_BYTES]);

/* Returns whether a local session with the name hash `name` may have requested sender names. False positives are
 * possible. */
bool remote_may_want_sender_names(struct router *router, uint64_t name);

/* Applies another node's `claim`, and evicts local sessions with older claims. Newer local claims (and equal ones, if
 * `win_ties`) are copied to `newer_claims`, one port each, to be sent to that node. Returns their number. */
size_t remote_handle_claim(struct router *router, const struct remote_claim *claim, bool win_ties,
                           struct remote_claim newer_claims[REMOTE_CLAIM_MAX_PORTS]);

/* Delivers another node's `publication` to local live subscribers. */
void remote_deliver_publication(struct router *router, const struct remote_publication *publication);

/* Notifies all local live subscribers that publications may have been lost. */
void remote_report_gap(struct router *router);

/* Returns whether a local publication was dropped before reaching on_publication since the last call. */
bool remote_test_and_clear_gap(struct router *router);

/* Wakes every worker, for example to send the responses to newly confirmed subscriptions. */
void remote_wake_workers(struct router *router);

/* Returns whether the group and name in `name` have a link on this node. */
bool remote_is_online(struct router *router, struct full_address name);

/* Moves this node's queued presence changes to `changes`; see presence_dequeue_changes. */
void remote_dequeue_presence(struct router *router, struct presence_changes *changes);

/* Publishes `change` as $presence/NAME; see presence_publish. */
void remote_publish_presence(struct router *router, const struct presence_change *change);

/* Invokes the handlers now for all queued envelopes, such as those from remote_publish_presence. Must not be called
 * from a handler other than on_iteration_end. */
void remote_flush_envelopes(struct router *router);

/* Sends `requester` the `name` for `hash`; "" means unknown. */
void remote_send_whois_response(struct router *router, struct remote_requester requester, uint64_t hash,
                                const char *name);

/* Forwards a store `response` to the worker that owns its caller_id. */
void remote_send_store_response(struct router *router, const struct store_response *response);

/* Notifies the workers that the store node was lost, which ends all of their consumers. */
void remote_report_store_lost(struct router *router);

/* Returns whether the cluster thread has no outstanding request at the local store. */
bool remote_is_store_idle(const struct router *router);

/* Sets whether several nodes serve a store. While they do, requests fail with STORE_TWO_NODES. */
void remote_set_store_conflict(struct router *router, bool has_conflict);

/* Tells the local store, if any, whether this node is partitioned from the other nodes. */
void remote_set_store_partitioned(struct router *router, bool is_partitioned);
/* Enqueues `request` for the local store. Returns STORE_OK if a response will follow, otherwise the error. */
enum store_status remote_enqueue_store_request(struct router *router, const struct store_request *request);

/* Returns whether the workers submit their requests to the local store. Initially they do, unless the store is
 * shared. */
bool remote_is_store_local(const struct router *router);

/* Directs the workers' requests to the local store or to the cluster. Requests that the cluster thread has already
 * enqueued are submitted first. */
void remote_set_store_local(struct router *router, bool is_local);

/* Returns the id of the shared store while this node serves it, otherwise 0. */
uint64_t remote_get_shared_store_id(const struct router *router);

/* Invokes a handler for each envelope of `block`. Called by routing/inbox.c. */
void remote_dispatch_block(struct router *router, struct block *block);

#endif

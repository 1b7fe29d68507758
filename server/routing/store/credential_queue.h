/* Sends the credential of each full handshake to the credential directory, and retries until the store has it. It uses
 * the worker's own request queue, so the entry precedes any message that the client sends after connecting. */
#ifndef THRONG_SERVER_ROUTING_STORE_CREDENTIAL_QUEUE_H
#define THRONG_SERVER_ROUTING_STORE_CREDENTIAL_QUEUE_H

#include "common/list.h"
#include "proto/identity/credential.h"
#include "server/store/store.h"

struct router;

struct credential_queue {
    struct list in_flight, failed; /* lists of requests, oldest first */
    size_t bytes;                  /* total size of both lists */
    uint64_t request_count, retry_at_ms;
    bool is_store_failing; /* the last response was an error, so only one request is retried at a time */
};

/* Initializes a zeroed `queue`. */
void credential_queue_init(struct credential_queue *queue);

/* Frees all in-flight and failed requests. */
void credential_queue_destroy(struct credential_queue *queue);

/* Sends `packed`, whose signature has been verified, for the client `name` of `group` (hashes, as in struct
 * store_request). A credential is queued at most once. If the queue is full, logs a warning and drops the credential.
 */
void credential_queue_add(struct router *router, uint64_t group, uint64_t name, const struct signed_credential *packed);

/* Handles the store's response to a request of this queue. Returns false if `response` is to another request. */
bool credential_queue_handle_response(struct router *router, const struct store_response *response);

/* Retries failed requests once the retry delay has elapsed. Call at each tick. */
void credential_queue_retry(struct router *router);

#endif

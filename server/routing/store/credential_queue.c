#include "server/routing/store/credential_queue.h"

#include <stdlib.h>

#include "server/base/log.h"
#include "server/credentials/credential_batch.h"
#include "server/routing/store/store_requests.h"

enum { MAX_QUEUE_BYTES = 2 << 20, RETRY_DELAY_MS = 250, MAX_RETRIES_PER_TICK = 256 };

/* Set in the caller_id of this queue's requests, and of no other. */
static constexpr uint64_t CALLER_ID_BITS = UINT64_C(3) << 62;

struct credential_request {
    struct list link;
    uint64_t caller_id, group, name;
    size_t length;
    uint8_t bytes[];
};

void credential_queue_init(struct credential_queue *queue) {
    list_init(&queue->in_flight);
    list_init(&queue->failed);
}

static void free_requests(struct list *list) {
    while (!list_is_empty(list))
        free(CONTAINER_OF(list_pop_front(list), struct credential_request, link));
}

void credential_queue_destroy(struct credential_queue *queue) {
    free_requests(&queue->in_flight);
    free_requests(&queue->failed);
}

/* Appends `request`, which must be in no list, to the failed list and restarts the retry delay. */
static void record_failure(struct router *router, struct credential_request *request) {
    struct credential_queue *queue = &router->credential_queue;
    list_append(&queue->failed, &request->link);
    queue->is_store_failing = true;
    queue->retry_at_ms = context_now_ms(router->context) + RETRY_DELAY_MS;
}

/* Submits `request`, which must be in no list, and appends it to the in-flight list, or on error to the failed list. */
static void send_request(struct router *router, struct credential_request *request) {
    struct store_request store_request = {.kind = STORE_CREDENTIALS,
                                          .caller_id = request->caller_id,
                                          .group = request->group,
                                          .sender = request->name,
                                          .max_response = STORE_INLINE_RESPONSE_BYTES,
                                          .body = {request->bytes, request->length}};
    if (store_requests_send_internal(router, store_request) == STORE_OK)
        list_append(&router->credential_queue.in_flight, &request->link);
    else
        record_failure(router, request);
}

/* Returns the request in `list` that holds `packed`, the credential of `name`, or nullptr. */
static struct credential_request *find_request(struct list *list, uint64_t name,
                                               const struct signed_credential *packed) {
    size_t offset = CREDENTIAL_BATCH_HEADER_BYTES + CREDENTIAL_ENTRY_HEADER_BYTES;
    LIST_FOR_EACH (link, list) {
        struct credential_request *request = CONTAINER_OF(link, struct credential_request, link);
        if (request->name == name && request->length == offset + packed->length &&
            memcmp(request->bytes + offset, packed->bytes, packed->length) == 0)
            return request;
    }
    return nullptr;
}

void credential_queue_add(struct router *router, uint64_t group, uint64_t name,
                          const struct signed_credential *packed) {
    struct credential_queue *queue = &router->credential_queue;
    if (!context_get_settings(router->context)->store_enabled ||
        (router->request_queue.store == NULL && !router->shared->has_cluster))
        return;
    if (find_request(&queue->in_flight, name, packed) != nullptr)
        return;
    struct credential_request *failed_request = find_request(&queue->failed, name, packed);
    if (failed_request != nullptr) { /* Retry now, so that it precedes the client's messages. */
        list_remove(&failed_request->link);
        send_request(router, failed_request);
        return;
    }
    size_t length = CREDENTIAL_BATCH_HEADER_BYTES + CREDENTIAL_ENTRY_HEADER_BYTES + packed->length;
    struct credential_request *request = queue->bytes < MAX_QUEUE_BYTES ? calloc(1, sizeof *request + length) : NULL;
    if (request == NULL) {
        log_rate_limited("credential directory",
                         "%zu bytes of credentials are queued for the store (queue full); further clients that no "
                         "register lists enter the credential directory only at their next full handshake",
                         queue->bytes);
        return;
    }
    request->caller_id =
        CALLER_ID_BITS | ++queue->request_count << TABLE_INDEX_BITS | router->sessions->table.first_index;
    request->group = group;
    request->name = name;
    request->length = length;
    credential_batch_write_entry(request->bytes + CREDENTIAL_BATCH_HEADER_BYTES, CREDENTIAL_SEEN, packed->bytes,
                                 packed->length);
    list_init(&request->link);
    queue->bytes += sizeof *request + length;
    send_request(router, request);
}

bool credential_queue_handle_response(struct router *router, const struct store_response *response) {
    struct credential_queue *queue = &router->credential_queue;
    if ((response->caller_id & CALLER_ID_BITS) != CALLER_ID_BITS)
        return false;
    LIST_FOR_EACH (link, &queue->in_flight) {
        struct credential_request *request = CONTAINER_OF(link, struct credential_request, link);
        if (request->caller_id != response->caller_id)
            continue;
        list_remove(link);
        if (response->status != STORE_OK) {
            record_failure(router, request);
            break;
        }
        queue->is_store_failing = false;
        queue->bytes -= sizeof *request + request->length;
        free(request);
        break;
    }
    return true;
}

void credential_queue_retry(struct router *router) {
    struct credential_queue *queue = &router->credential_queue;
    uint64_t now_ms = context_now_ms(router->context);
    for (size_t count = 0; count < MAX_RETRIES_PER_TICK && !list_is_empty(&queue->failed); count++) {
        if (queue->is_store_failing && now_ms < queue->retry_at_ms)
            return;
        queue->retry_at_ms = now_ms + RETRY_DELAY_MS;
        send_request(router, CONTAINER_OF(list_pop_front(&queue->failed), struct credential_request, link));
    }
}

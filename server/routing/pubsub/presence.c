#include "server/routing/pubsub/presence.h"

#include <stdio.h>

#include "server/base/log.h"
#include "server/routing/pubsub/topics.h"
#include "server/routing/store/store_requests.h"
#include "server/store/topics/topics.h"

enum { PAYLOAD_BYTES = 64, TOPIC_BYTES = sizeof "$presence/" + NAME_BYTES };

void presence_publish(struct router *router, const struct presence_change *change) {
    char topic[TOPIC_BYTES], payload[PAYLOAD_BYTES] = "online";
    uint8_t plaintext[PUBLISH_HEADER_BYTES + TOPIC_BYTES + PAYLOAD_BYTES];
    snprintf(topic, sizeof topic, "$presence/%s", change->text);
    if (!change->online)
        snprintf(payload, sizeof payload, "offline %s", reason_get_label(change->reason));
    struct publication publication = {.topic = byte_span_from_string(topic), .payload = byte_span_from_string(payload)};
    topics_broadcast(router, change->group, (struct byte_span){plaintext, publication_encode(&publication, plaintext)},
                     0, true);
    struct publish_record record = {.position = {0, 1, 1}, .topic = publication.topic, .payload = publication.payload};
    enum store_status status = store_requests_send_internal(
        router, (struct store_request){.kind = STORE_PUBLISH,
                                       .flags = PUBLISH_BY_RELAY,
                                       .group = change->group,
                                       .body = {plaintext, publish_encode(&record, plaintext)}});
    if (status != STORE_OK && status != STORE_DISABLED)
        log_rate_limited("presence", "cannot deliver %s to kept subscriptions, if any: %s", topic,
                         store_status_get_label(status));
}

static void drain_changes(struct router *router, bool should_publish) {
    struct presence_changes changes = STAILQ_HEAD_INITIALIZER(changes);
    presence_dequeue_changes(sessions_get_registry(router->sessions), &changes);
    for (struct presence_change *change; (change = STAILQ_FIRST(&changes)) != NULL;) {
        STAILQ_REMOVE_HEAD(&changes, next);
        if (should_publish)
            presence_publish(router, change);
        presence_change_free(change);
    }
}

void presence_publish_changes(struct router *router) {
    if (router->context->worker_index == 0 && !router->shared->has_cluster)
        drain_changes(router, router->context->state == RUN_SERVING);
}

void presence_destroy(struct router *router) {
    drain_changes(router, false);
}

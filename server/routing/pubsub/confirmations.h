/* Deferred SUBSCRIBED responses. In a cluster, a live subscription is confirmed only after every other node has
 * received it; its response is queued here until then. */
#ifndef THRONG_SERVER_ROUTING_PUBSUB_CONFIRMATIONS_H
#define THRONG_SERVER_ROUTING_PUBSUB_CONFIRMATIONS_H

#include "server/routing/router.h"

/* Calls fanout_subscribe for `request` and queues the response to `from`. Returns false, without subscribing, if the
 * queue is full or allocation fails. May be called with the registry lock held. */
bool confirmations_subscribe(struct router *router, const struct session_ref *from,
                             const struct subscribe_record *request, bool no_local);

/* Sends the responses whose subscriptions the cluster has confirmed. Call whenever the worker is woken. */
void confirmations_send(struct router *router);

/* Discards all queued responses. */
void confirmations_destroy(struct router *router);

#endif

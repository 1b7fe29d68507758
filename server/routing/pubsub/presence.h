/* Publishes $presence/NAME. One thread publishes for all workers, which keeps a name's online and offline events in
 * order: worker 0, or in a cluster the cluster thread (see server/cluster/sync/presence_sync.h). */
#ifndef THRONG_SERVER_ROUTING_PUBSUB_PRESENCE_H
#define THRONG_SERVER_ROUTING_PUBSUB_PRESENCE_H

#include "server/identity/presence.h"
#include "server/routing/router.h"

/* Publishes the queued presence changes. Does nothing in a cluster or on a worker other than 0. Call at each tick. */
void presence_publish_changes(struct router *router);

/* Publishes `change` to live subscribers on all nodes, and submits it to the store for durable subscriptions. */
void presence_publish(struct router *router, const struct presence_change *change);

/* Discards the queued presence changes. Call after all sessions have ended. */
void presence_destroy(struct router *router);

#endif

/* Publish-subscribe workload: the pool's first client publishes, and each subscriber must receive its copies once and
 * in order. */
#ifndef THRONG_LOADTEST_LOAD_TOPIC_TRAFFIC_H
#define THRONG_LOADTEST_LOAD_TOPIC_TRAFFIC_H

#include "loadtest/load/traffic.h"

enum { TOPIC_TRAFFIC_MIN_SIZE = 16, TOPIC_TRAFFIC_MAX_SUBSCRIBERS = 100000000 };

struct topic_plan {
    uint64_t subscriber_count; /* at most the pool's client count; all clients must have been admitted */
    uint64_t filter_count;     /* assigned round-robin; each publication matches a random one */
    bool durable;
    uint64_t seed;
    uint64_t stalled_count; /* additional TCP clients that subscribe but never read; their copies are not counted */
};

/* Creates the workload. `pool` must not grow afterwards. */
struct topic_traffic *topic_traffic_new(struct client_pool *pool, struct topic_plan plan);

/* Frees `traffic`. Accepts NULL. */
void topic_traffic_free(struct topic_traffic *traffic);

/* Creates all subscriptions, and waits until the relay has confirmed each. */
bool topic_traffic_subscribe(struct topic_traffic *traffic, struct error *error);

/* Removes all subscriptions, and waits until the relay has confirmed each. */
bool topic_traffic_unsubscribe(struct topic_traffic *traffic, struct error *error);

/* Runs WORKLOAD_PUBLISH or WORKLOAD_BACKLOG, with the contract of traffic_run. The window, rate and count of `load` are
 * in publications; its max_in_flight and `totals` are in copies. A durable copy counts as delivered once the relay has
 * confirmed its acknowledgement. */
bool topic_traffic_run(struct topic_traffic *traffic, const struct load *load, struct totals *totals,
                       struct error *error);

#endif

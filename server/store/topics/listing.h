/* Lists durable subscriptions and retained values, from a process other than the relay. No transaction is open while
 * `visit` runs, so it may be slow. A corrupt row is an error. */
#ifndef THRONG_SERVER_STORE_TOPICS_LISTING_H
#define THRONG_SERVER_STORE_TOPICS_LISTING_H

#include "server/store/topics/subscriptions.h"

/* Calls `visit` for each durable subscription. */
bool store_list_subscriptions(struct engine *engine, void (*visit)(void *context, const struct subscription *),
                              void *context, struct error *error);

struct listed_retained {
    char topic[TOPIC_MAX_BYTES + 1], publisher[NAME_BYTES];
    size_t payload_bytes;
    uint64_t time_ms;
};

/* Calls `visit` for each retained value of `group` that matches `filter`, which must be valid. */
bool store_list_retained(struct engine *engine, uint64_t group, struct byte_span filter,
                         void (*visit)(void *context, const struct listed_retained *), void *context,
                         struct error *error);

#endif

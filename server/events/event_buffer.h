/* The most recent events, in a fixed amount of memory. Thread-safe.
 *
 * There are three pools, so that no category evicts another: connections and disconnections, refusals of authenticated
 * names, and refusals that any peer can cause. Within a pool, a client with many events evicts its own. */
#ifndef THRONG_SERVER_EVENTS_EVENT_BUFFER_H
#define THRONG_SERVER_EVENTS_EVENT_BUFFER_H

#include "server/events/event.h"

enum { EVENT_BUFFER_MAX_PER_CLIENT = 16 }; /* in each pool */

struct event_buffer;

/* Returns a buffer with `pool_capacity` events per pool, or NULL if allocation fails. */
struct event_buffer *event_buffer_new(uint32_t pool_capacity);

/* Frees `buffer`. Accepts NULL. */
void event_buffer_free(struct event_buffer *buffer);

/* Copies `event` into its pool, evicting an older event if the pool or the client's share is full. */
void event_buffer_add(struct event_buffer *buffer, const struct event *event);

struct buffered_event {
    struct event event;
    uint64_t sequence;        /* from 1 */
    uint64_t duplicate_count; /* earlier similar events that this one replaced */
};

struct buffered_event_list {
    struct buffered_event *events; /* in sequence order; the caller frees the array */
    size_t count;
    uint64_t last_sequence; /* of the latest event ever added */
};

/* Copies the buffered events after `after_sequence` to `list`. Returns false if allocation fails. */
bool event_buffer_list(struct event_buffer *buffer, uint64_t after_sequence, struct buffered_event_list *list);

/* Returns the number of events evicted so far. */
uint64_t event_buffer_get_evicted_count(struct event_buffer *buffer);

#endif

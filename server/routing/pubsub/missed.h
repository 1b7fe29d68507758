/* For each live subscriber, the number of dropped publications not yet reported to it in a MISSED record. */
#ifndef THRONG_SERVER_ROUTING_PUBSUB_MISSED_H
#define THRONG_SERVER_ROUTING_PUBSUB_MISSED_H

#include "server/routing/pubsub/filters.h"
#include "server/session/session.h"

struct missed_counts {
    struct number_set sessions;
    struct hash_index counts;
    uint32_t cursor;     /* position in `sessions`, for missed_notify_batch */
    uint32_t gap_cursor; /* position among all subscribers while a gap is being marked; otherwise TABLE_NONE */
    atomic_bool has_gap; /* set by any thread when publications for this worker may have been dropped */
};

/* Initializes a zeroed `missed`. Returns false if allocation fails; call missed_destroy even then. */
bool missed_init(struct missed_counts *missed);

/* Frees the index of counts. */
void missed_destroy(struct missed_counts *missed);

/* Adds `copy_count` to the saturating count of `session`. */
void missed_add_count(struct missed_counts *missed, uint32_t session, uint32_t copy_count);

/* Discards the count of `session`, if it has one. */
void missed_remove_session(struct missed_counts *missed, uint32_t session);

/* The out-of-line part of missed_notify_session. */
bool missed_notify_slow_path(struct missed_counts *missed, struct sessions *sessions, const struct session_ref *to);

/* Sends `to` a MISSED record if it has an unreported count. Returns false if the record cannot be sent yet; no
 * publication may be sent before it. */
static inline bool missed_notify_session(struct missed_counts *missed, struct sessions *sessions,
                                         const struct session_ref *to) {
    return number_set_is_empty(&missed->sessions) || missed_notify_slow_path(missed, sessions, to);
}

/* Notifies a bounded batch of sessions, so that a subscriber whose queue has drained gets its count even if nothing
 * more is published. Call at each tick. */
void missed_notify_batch(struct missed_counts *missed, struct sessions *sessions, const struct filters *filters);

#endif

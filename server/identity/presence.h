/* The queue of presence changes: names that have come online or gone offline, in chronological order. */
#ifndef THRONG_SERVER_IDENTITY_PRESENCE_H
#define THRONG_SERVER_IDENTITY_PRESENCE_H

#include "server/identity/registry.h"

struct presence_change {
    STAILQ_ENTRY(presence_change) next;
    uint64_t group, name;
    bool online;
    uint8_t reason; /* the Wire__Reason for going offline */
    char text[NAME_BYTES];
};

static inline bool name_is_online(const struct name *name) {
    return name->session_count > 0 || name->gateway_count > 0;
}

/* Queues a presence change if the name of `identity` is no longer in the state `was_online`. Call after changing the
 * name's session or gateway count. The change is lost if allocation fails. */
void presence_record_change(const struct write_lock *lock, struct identity identity, bool was_online,
                            Wire__Reason reason);

/* Moves all queued changes to the end of `changes`. Acquires the registry write lock if there are any. The caller frees
 * each with presence_change_free. */
void presence_dequeue_changes(struct registry *registry, struct presence_changes *changes);
void presence_change_free(struct presence_change *change);

#endif

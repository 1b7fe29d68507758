/* When a name is at its session quota, its longest-idle link is evicted unless it responds to a ping. There is no list
 * of a name's sessions, so the name is marked and each worker's sweep finds its links. Meanwhile the new client is
 * refused, and retries. A sleeper cannot respond to a ping, so it is evicted only for a new client that has sent a
 * valid record: a HELLO alone may be a replay. */
#ifndef THRONG_SERVER_SESSION_QUOTA_EVICTION_H
#define THRONG_SERVER_SESSION_QUOTA_EVICTION_H

#include <pthread.h>

#include "server/transport/transport.h"

enum { QUOTA_EVICTION_SLOTS = 1024 };

/* The marked names, shared by all workers. Zero-initialize it and initialize `lock`. */
struct quota_eviction_table {
    pthread_mutex_t lock;
    _Atomic uint64_t active_until_ms; /* no name is marked after this time */
    struct quota_eviction_entry {
        uint32_t name_index; /* index in the registry */
        uint64_t name_hash;
        uint64_t first_refused_ms, last_refused_ms; /* when a new client of this name was refused */
        bool eviction_pending; /* refused again since the name was marked or last had an eviction */
        bool sleeper_eviction_pending, has_sleeper;
        const struct link *candidate; /* the longest-idle link so far; compared but never dereferenced */
        uint64_t candidate_last_received_ms, candidate_found_ms;
    } entries[QUOTA_EVICTION_SLOTS];
};

struct sessions;

/* Marks the name of `link`, which is at its quota, for eviction. `is_confirmed` is true if the new client has sent a
 * valid record. Returns whether the sweep has found a sleeper of that name, which only such a client can evict. */
bool quota_eviction_request(struct sessions *sessions, const struct link *link, bool is_confirmed);

/* Pings or evicts the confirmed link `link`, which has been idle for `idle_ms`, if its name is marked. Returns whether
 * it was evicted. Called by the sweep. The registry lock must not be held. */
bool quota_eviction_check_link(struct sessions *sessions, struct link *link, uint64_t idle_ms);

#endif

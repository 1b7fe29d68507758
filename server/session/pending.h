/* Handshakes that have been granted but not yet confirmed, across all workers. Enforces their limits, and caches each
 * response for duplicates of its HELLO. Thread-safe.
 *
 * A HELLO that has been seen before may be a replay. Such HELLOs count against a separate per-name limit and may use
 * only half of the other limits, so that they cannot exhaust the capacity that a client's fresh HELLO needs. */
#ifndef THRONG_SERVER_SESSION_PENDING_H
#define THRONG_SERVER_SESSION_PENDING_H

#include <pthread.h>

#include "proto/handshake/handshake.h"
#include "server/config/settings.h"
#include "server/memory/fair_share.h"
#include "server/memory/index.h"
#include "server/session/replay_cache.h"

enum { PENDING_COUNTERS = 1 << 16 };

struct pending_handshakes {
    pthread_mutex_t lock;
    struct slot_table entries;
    struct hash_index by_ephemeral, by_session;
    struct fair_share by_source; /* counts the entries that are not rekeys */
    /* Indexed by keyed hash. Names that collide share one limit for the few seconds that both are pending. */
    uint16_t by_name[PENDING_COUNTERS];
    /* Separate, so that a high rate of successful handshakes cannot evict the HELLOs that are being replayed. */
    struct replay_cache confirmed_hellos, unconfirmed_hellos;
};

/* The lookup keys of one entry. All except `session_index` are keyed hashes. */
struct pending_keys {
    uint64_t ephemeral, source, name, path;
    uint32_t session_index;
};

/* Initializes `pending`, which must be zeroed. Returns false if out of memory; call pending_destroy even then. */
bool pending_init(struct pending_handshakes *pending);
void pending_destroy(struct pending_handshakes *pending);

/* Returns whether the total and per-source limits, which can be checked before a HELLO is decrypted, allow another
 * handshake from `source`. */
bool pending_has_capacity(struct pending_handshakes *pending, const struct settings *settings, uint64_t source);

/* Returns the quota owner for an unauthenticated `source`, which acts as both its own group and its own name. */
static inline struct quota_owner source_to_quota_owner(uint64_t source) {
    return (struct quota_owner){source, source};
}

/* Adds an entry with a copy of the `size` bytes of `response`. Returns false if a limit is reached or out of memory.
 * For a rekey, `settings` is NULL and no limit applies, because each session has at most one. */
bool pending_add(struct pending_handshakes *pending, const struct settings *settings, struct pending_keys keys,
                 const uint8_t *response, size_t size);

/* Removes the entry for `session_index`, if there is one. `confirmed` is true if its client has used the granted
 * key. */
void pending_remove(struct pending_handshakes *pending, uint32_t session_index, bool confirmed);

/* Copies the cached response for the HELLO with the hash `ephemeral` to `response` and returns its size, or returns 0
 * if there is none. Counts the entry as replayed, and records whether `path` differs from its original path. */
size_t pending_find_response(struct pending_handshakes *pending, const struct settings *settings, uint64_t ephemeral,
                             uint64_t path, uint8_t response[FRAME_MAX_UNSEALED_BYTES]);

/* Returns whether a duplicate of the session's HELLO has arrived from a different path than the original. */
bool pending_has_multiple_paths(struct pending_handshakes *pending, uint32_t session_index);

/* Returns the number of entries. */
uint32_t pending_count(struct pending_handshakes *pending);

#endif

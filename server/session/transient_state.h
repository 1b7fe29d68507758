/* State that a session needs only temporarily: a secondary key during a rekey (the offered new key or the retired old
 * one), and held records. A held record is an outgoing plaintext that waits for a new key or for path validation. */
#ifndef THRONG_SERVER_SESSION_TRANSIENT_STATE_H
#define THRONG_SERVER_SESSION_TRANSIENT_STATE_H

#include "server/session/session.h"

struct held_record {
    STAILQ_ENTRY(held_record) next;
    uint16_t length;
    uint8_t kind, flags;
    uint8_t plaintext[];
};

enum secondary_key_state { SECONDARY_KEY_NONE, SECONDARY_KEY_OFFERED, SECONDARY_KEY_RETIRED };

struct transient_state {
    uint32_t session_index, index;
    STAILQ_HEAD(, held_record) held_records;
    size_t held_bytes;
    uint64_t held_progress_ms; /* when the queue became non-empty or a record last left it */
    enum secondary_key_state key_state;
    uint8_t generation;
    bool has_identity;        /* set for a key that was offered through a handshake */
    struct identity identity; /* becomes the link's identity at the key switch */
    uint64_t key_expires_ms;  /* 0 if the secondary key does not expire */
    struct flow received;     /* receive counters of a retired key */
    uint64_t replay_window;
    uint8_t key[]; /* the secondary key; session_get_key_size long */
};

/* Initializes the table and index of transient states in `sessions`. Returns false if out of memory. */
bool transient_states_init(struct sessions *sessions);

/* Returns the transient state of the session `ref`, or NULL if it has none. */
struct transient_state *transient_state_find(const struct sessions *sessions, const struct session_ref *ref);

static inline bool transient_state_has_held_records(const struct sessions *sessions, const struct session_ref *ref) {
    const struct transient_state *transient = transient_state_find(sessions, ref);
    return transient != NULL && !STAILQ_EMPTY(&transient->held_records);
}

/* Returns the transient state of the session `ref`, creating it if necessary. Returns NULL if out of memory. */
struct transient_state *transient_state_find_or_create(struct sessions *sessions, const struct session_ref *ref);

/* Appends a copy of `header` and `plaintext` to the session's held records, and charges it to the link's backlog.
 * Returns false if out of memory. */
bool transient_state_hold_record(struct sessions *sessions, const struct session_ref *ref,
                                 const struct held_record *header, const uint8_t *plaintext,
                                 enum alloc_priority priority);

/* Removes, wipes and frees the first held record, which must exist. */
void transient_state_pop_record(struct sessions *sessions, const struct session_ref *ref,
                                struct transient_state *transient);

/* Frees all held records and counts them in `bytes_discarded`. */
void transient_state_discard_records(struct sessions *sessions, const struct session_ref *ref,
                                     struct transient_state *transient);

/* Wipes the secondary key, if any, and releases its identity. The registry lock must not be held. */
void transient_state_drop_key(struct sessions *sessions, const struct session_ref *ref,
                              struct transient_state *transient);

/* Frees the session's transient state if it has neither a secondary key nor held records. */
void transient_state_free_if_empty(struct sessions *sessions, const struct session_ref *ref);

/* Frees the session's transient state, if any, with its key and held records. The registry lock must not be held. */
void transient_state_free(struct sessions *sessions, const struct session_ref *ref);

/* Drops the secondary key in the allocated slot `index` of `sessions->transient_states` if it has expired, and frees
 * the slot if it is then empty. Called by the sweep. The registry lock must not be held. */
void transient_state_expire_key(struct sessions *sessions, uint32_t index);

#endif

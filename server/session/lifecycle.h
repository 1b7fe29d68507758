/* The session lifecycle: creation, activation and termination. */
#ifndef THRONG_SERVER_SESSION_LIFECYCLE_H
#define THRONG_SERVER_SESSION_LIFECYCLE_H

#include "server/session/session.h"

/* Creates a pending session on the link `link_index` from the key and port in `grant`, completes `grant`, and sets
 * `*ref`. Returns false if out of memory. */
bool session_create(struct sessions *sessions, uint32_t link_index, unsigned class_id, struct grant *grant,
                    struct session_ref *ref);

/* Creates pending sessions, like session_create, for `count` consecutive ports of a gateway from `grants[0].port`.
 * `requested_count` is the size of the gateway's whole request. Returns the number created, which is less than `count`
 * if out of memory. The registry lock must not be held. */
size_t session_create_ports(struct sessions *sessions, struct link *tcp_link, struct grant *grants, size_t count,
                            uint32_t requested_count, struct session_ref *refs);

/* Sets the port of the pending session `ref`, which must not be a gateway port. */
void session_set_port(const struct sessions *sessions, struct session_ref *ref, uint32_t port);

/* Resets the counters and the lifetime for a key that has just been installed in `ref`, and sets its `generation`. */
void session_reset_key_state(struct sessions *sessions, const struct session_ref *ref, unsigned generation);

/* Makes the pending session `ref` live: claims its address, or counts a control session against the gateway quota.
 * Returns 0, QUOTA or MEMORY_FULL. Sets `*replaced_index` to the session that held the address, which the caller must
 * have evicted, or to TABLE_NONE. */
Wire__Reason session_activate(const struct write_lock *lock, struct sessions *sessions, const struct session_ref *ref,
                              uint32_t *replaced_index);

/* Wipes the key and frees the slot of `ref`. This only undoes session_create: use session_end for a session that has
 * been granted to a client. */
void session_free(struct sessions *sessions, const struct session_ref *ref);

/* Checks `identity` and `suite` against the current time and config: expiry, revocation, authority, ticket epoch and
 * enabled suites. Returns 0 if the session is allowed, or the reason why it is not. */
Wire__Reason session_check_authorization(const struct sessions *sessions, struct identity identity, unsigned suite);

/* The functions below may acquire the registry lock, so the caller must not hold it. */

/* Ends and frees the session `ref` without notifying the client. Also frees a UDP link. */
void session_end(struct sessions *sessions, const struct session_ref *ref, Wire__Reason reason);

/* Notifies the client of `reason` and ends the session `ref`. For a TCP link's own session, this ends the link, and the
 * session ends at the end of the loop iteration. */
void session_close(struct sessions *sessions, const struct session_ref *ref, Wire__Reason reason);

/* Applies session_close to the link's own session. Also accepts a TCP link that has no session yet. */
void link_close(struct sessions *sessions, struct link *link, Wire__Reason reason);

/* Sends the end reason to the client and ends the link's own session. `link` comes from
 * transport_dequeue_ending_link. */
void session_finish_tcp_link(struct sessions *sessions, struct link *link);

#endif

/* UDP address migration and path validation. A session migrates to the source address of its newest valid record. Until
 * that address has responded to a ping, it is sent no more bytes than were received from it (anti-amplification). */
#ifndef THRONG_SERVER_SESSION_PATH_H
#define THRONG_SERVER_SESSION_PATH_H

#include "server/session/session.h"

/* Migrates the link to `path` if `is_newest`, and adds `size` to the send credit of an unvalidated link if the record
 * came from its address. Call for each valid UDP record on the slow path. */
void path_handle_record(struct sessions *sessions, const struct session_ref *ref, const struct ip_path *path,
                        size_t size, bool is_newest);

/* Sends the ping whose pong validates the link's address, if the send credit and the key's block limit allow. */
void path_send_challenge(struct sessions *sessions, const struct session_ref *ref);

/* Returns whether the link's send credit covers the ping of path_send_challenge. */
bool path_can_send_challenge(const struct session_ref *ref);

/* Validates the link's address and sends its held records, if `token` matches the challenge. The pong must have come
 * from that address. */
void path_handle_pong(struct sessions *sessions, const struct session_ref *ref, uint64_t token);

#endif

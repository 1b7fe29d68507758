/* Creates and wipes a session key in the relay's stored form, which is session_get_key_size long. */
#ifndef THRONG_SERVER_SESSION_KEYS_H
#define THRONG_SERVER_SESSION_KEYS_H

#include "server/session/session.h"

/* Writes the stored form of `grant->key` to `key`. If the suite uses key groups, first joins one. A suite with derived
 * keys then overwrites `grant->key` with the derived key; any other sets `grant->cluster_key`. Returns false if out of
 * memory. */
bool session_init_key(struct sessions *sessions, const struct session_ref *ref, enum alloc_priority priority,
                      struct grant *grant, uint8_t *key);

/* Wipes the stored key `key`, and leaves its key group if it has one. */
void session_wipe_key(struct sessions *sessions, const struct suite *suite, uint8_t *key);

#endif

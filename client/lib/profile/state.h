/* The module that holds a client's session ticket and, after throng_set_state, persists it to a file. */
#ifndef THRONG_CLIENT_LIB_PROFILE_STATE_H
#define THRONG_CLIENT_LIB_PROFILE_STATE_H

#include "client/lib/connection/module.h"

/* Makes the client request session tickets and resume with them. Returns false if allocation fails. */
MUST_USE bool state_attach(struct throng *client);

/* Returns whether throng_set_state has configured a state file. */
bool state_has_file(const struct throng *client);

/* Writes the client's renewed profile to its state file, if it has one. Returns false and sets `error` if the write
 * fails. */
MUST_USE bool state_save_profile(struct throng *client, struct error *error);

#endif

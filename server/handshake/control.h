/* Handles records that may change a session: its first record, which confirms it, and control records. */
#ifndef THRONG_SERVER_HANDSHAKE_CONTROL_H
#define THRONG_SERVER_HANDSHAKE_CONTROL_H

#include "server/handshake/handshakes.h"
#include "server/session/open.h"

/* Opens and processes one slow-path record. Its session may end. The registry lock must not be held. */
void control_handle_record(struct handshakes *handshakes, const struct received_record *received);

#endif

/* Dispatches the envelopes that other threads have sent to this one. */
#ifndef THRONG_SERVER_ROUTING_INBOX_H
#define THRONG_SERVER_ROUTING_INBOX_H

#include "server/routing/router.h"

/* Handles all blocks in the inbox. Ends no session. Calling it after a claim orders the new session's messages after
 * those of the session that it replaced. */
void inbox_drain(struct router *router);

#endif

/* Whois: resolves a name hash to its text for a client, on this node or another. */
#ifndef THRONG_SERVER_ROUTING_WHOIS_H
#define THRONG_SERVER_ROUTING_WHOIS_H

#include "server/routing/router.h"

/* Sends `from` the name for `hash`. In a cluster, a name that is unknown locally is looked up asynchronously. */
void whois_handle_request(struct router *router, const struct session_ref *from, uint64_t hash);

/* Copies the name for `hash` to `text` if a local session of `group` has it, otherwise "". */
void whois_find_name(const struct read_lock *lock, uint64_t group, uint64_t hash, char text[NAME_BYTES]);

#endif

#include "server/routing/whois.h"

#include "server/routing/queue/worker_queue.h"
#include "server/session/emit.h"

void whois_find_name(const struct read_lock *lock, uint64_t group, uint64_t hash, char text[NAME_BYTES]) {
    const struct name *name = registry_find_name(lock, group, hash);
    const char *found = name != NULL && name->session_count > 0 ? name->text : "";
    memcpy(text, found, strlen(found) + 1);
}

/* Forwards the Whois for `hash` to the cluster thread. Returns false if the queue rejects it, so that no response will
 * follow. */
static bool query_other_nodes(struct router *router, struct full_address requester, uint32_t session, uint64_t hash) {
    struct whois_body query = {.hash = hash};
    struct envelope *envelope =
        worker_queue_try_enqueue(router, router->shared->worker_count, ENVELOPE_WHOIS, requester, sizeof query);
    if (envelope == NULL)
        return false;
    envelope->sender = session;
    memcpy(envelope->body, &query, sizeof query);
    return true;
}

void whois_handle_request(struct router *router, const struct session_ref *from, uint64_t hash) {
    char text[NAME_BYTES];
    ROUTING_READ(lock, router);
    whois_find_name(&lock, link_get_policy(router->sessions, from->link)->group, hash, text);
    if (text[0] != '\0' || !router->shared->has_cluster ||
        !query_other_nodes(router, session_get_address(router->sessions, from), from->index, hash))
        emit_whois(router->sessions, from, hash, text);
}

#include "server/session/path.h"

#include "server/session/emit.h"
#include "server/session/transient_state.h"

enum { PING_BYTES = 9 };

void path_handle_record(struct sessions *sessions, const struct session_ref *ref, const struct ip_path *path,
                        size_t size, bool is_newest) {
    struct link *link = ref->link;
    if (ref->session->state == SESSION_PENDING && pending_has_multiple_paths(&sessions->shared->pending, ref->index))
        link->path_validated = false; /* its WELCOME may have been received at a different address */
    if (is_newest && !link_is_on_path(link, path)) {
        udp_link_migrate(sessions->transport, link, path);
        sessions->context->stats.address_changes++;
    }
    if (!link->path_validated && link_is_on_path(link, path))
        link->send_credit = MIN(link->send_credit + size, (size_t)LINK_MAX_SEND_CREDIT) & LINK_MAX_SEND_CREDIT;
}

/* Returns a keyed hash of the link's address, the session index and the name, so that no challenge has to be stored. */
static uint64_t compute_challenge_token(const struct sessions *sessions, const struct session_ref *ref) {
    uint8_t bytes[sizeof ref->link->ip + 16] = {'p'};
    store_be16(bytes + 2, ref->link->port);
    store_be32(bytes + 4, ref->index);
    store_be64(bytes + 8, link_get_name(sessions, ref->link)->hash);
    memcpy(bytes + 16, &ref->link->ip, sizeof ref->link->ip);
    return registry_hash(sessions_get_registry(sessions), bytes, sizeof bytes);
}

void path_send_challenge(struct sessions *sessions, const struct session_ref *ref) {
    /* The challenge is retransmitted until the pong arrives, so it must leave half of the key's reserved blocks
     * unused. */
    if (flow_has_capacity(&ref->session->sent, 0, session_get_block_limit(sessions, ref) - FLOW_RESERVE_BLOCKS / 2))
        emit_control(sessions, ref, CONTROL(PING, .ping = compute_challenge_token(sessions, ref)), SEND_CLASS_URGENT);
}

bool path_can_send_challenge(const struct session_ref *ref) {
    return link_may_send(ref->link, suite_get_record_bytes(ref->suite, PING_BYTES));
}

void path_handle_pong(struct sessions *sessions, const struct session_ref *ref, uint64_t token) {
    if (ref->link->path_validated || token != compute_challenge_token(sessions, ref))
        return;
    ref->link->path_validated = true;
    emit_held_records(sessions, ref);
    transient_state_free_if_empty(sessions, ref);
}

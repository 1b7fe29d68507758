#include "server/session/evict.h"

#include "server/base/log.h"
#include "server/session/lifecycle.h"
#include "server/session/transient_state.h"

static const char stalled_message[] = "send queue stalled: no progress within limits.stall_timeout";
static const char heavy_user_message[] = "queues have filled relay.max_memory, and this name is a heavy user";

static void log_eviction(const struct sessions *sessions, const struct link *link, const char *explanation) {
    log_rate_limited("evictions", "%s %s in the group %s: %s",
                     link_is_tcp(link) ? "ended a link of" : "dropped the held records of",
                     link_get_name(sessions, link)->text, link_get_policy(sessions, link)->group_text, explanation);
}

static bool abort_link(struct sessions *sessions, struct link *link, Wire__Reason reason, const char *explanation) {
    log_eviction(sessions, link, explanation);
    tcp_connection_abort(sessions->transport, link, reason);
    return true;
}

bool evict_tcp_link(struct sessions *sessions, struct link *link) {
    struct transport *transport = sessions->transport;
    if (link->ending ? !tcp_connection_retains_identity(link) : !link->confirmed)
        return false;
    if (link->ending && transport_get_elapsed_ms(transport, link->last_received_tick) > TCP_CONNECTION_LINGER_MS) {
        Wire__Reason reason = session_check_authorization(sessions, link->identity, link_get_tcp_state(link)->suite);
        if (reason != 0)
            return abort_link(sessions, link, reason, reason_get_text(reason));
    }
    if (link_get_queued_bytes(link) > 0 && tcp_connection_is_stalled(transport, link))
        return abort_link(sessions, link, WIRE__REASON__TIMEOUT, stalled_message);
    return tcp_connection_get_charged_bytes(link) > 0 && backlog_should_evict(transport, link) &&
           abort_link(sessions, link, WIRE__REASON__MEMORY_FULL, heavy_user_message);
}

bool evict_held_records(struct sessions *sessions, uint32_t index) {
    struct transient_state *transient = table_get_slot(&sessions->transient_states, index);
    struct session_ref ref = session_get(sessions, transient->session_index);
    uint64_t now_ms = context_now_ms(sessions->context);
    if (transient->held_bytes == 0 || ref.link->ending)
        return false;
    bool is_stalled = now_ms - transient->held_progress_ms > sessions_get_settings(sessions)->stall_timeout_ms;
    if (is_stalled && link_is_tcp(ref.link) && tcp_connection_has_unsent(ref.link)) {
        transient->held_progress_ms = now_ms; /* the rekey request may not have reached the client yet */
        is_stalled = false;
    }
    if (!is_stalled && !backlog_should_evict(sessions->transport, ref.link))
        return false;
    log_eviction(sessions, ref.link, is_stalled ? stalled_message : heavy_user_message);
    if (!link_is_tcp(ref.link)) { /* UDP is unreliable, so the session can continue without these records */
        transient_state_discard_records(sessions, &ref, transient);
        return false;
    }
    session_close(sessions, &ref, is_stalled ? WIRE__REASON__TIMEOUT : WIRE__REASON__MEMORY_FULL);
    return true;
}

#include "server/handshake/gateway.h"

#include "server/routing/claim.h"
#include "server/routing/inbox.h"
#include "server/routing/remote.h"
#include "server/session/emit.h"
#include "server/session/lifecycle.h"
#include "server/session/transient_state.h"

enum {
    MAX_GRANTS_PER_BATCH = REMOTE_CLAIM_MAX_PORTS,
    GRANTS_BACKLOG_BYTES = 64 << 10,
    MAX_SLOTS_PER_BATCH = 1024,
    MAX_DUE_SESSIONS = 1024,
};

struct port_range {
    uint32_t first_port, count, granted_count;
};

struct gateway {
    struct gateway_ports ports;
    struct link *tcp_link;
    LIST_ENTRY(gateway) busy_entry;
    bool is_busy;
    size_t open_count;
    struct port_range open_requests[GATEWAY_MAX_OPENS];
};

static struct gateway *get_gateway(const struct link *tcp_link) {
    return CONTAINER_OF(link_get_tcp_state(tcp_link)->gateway, struct gateway, ports);
}

bool gateway_create(struct link *tcp_link) {
    struct gateway *gateway = budget_alloc(sizeof *gateway, ALLOC_NEW_CLIENT);
    if (gateway == NULL)
        return false;
    *gateway = (struct gateway){.ports.min_session_index = TABLE_NONE, .tcp_link = tcp_link};
    link_get_tcp_state(tcp_link)->gateway = &gateway->ports;
    return true;
}

static void set_busy(struct handshakes *handshakes, struct gateway *gateway, bool busy) {
    if (busy && !gateway->is_busy)
        LIST_INSERT_HEAD(&handshakes->busy_gateways, gateway, busy_entry);
    else if (!busy && gateway->is_busy)
        LIST_REMOVE(gateway, busy_entry);
    gateway->is_busy = busy;
}

bool gateway_enqueue_open(struct handshakes *handshakes, struct link *tcp_link, uint32_t first_port, uint32_t count) {
    struct gateway *gateway = get_gateway(tcp_link);
    if (gateway->open_count == GATEWAY_MAX_OPENS || (uint64_t)first_port + count > UINT64_C(1) << 32)
        return false;
    gateway->open_requests[gateway->open_count++] = (struct port_range){first_port, count, 0};
    set_busy(handshakes, gateway, true);
    return true;
}

void gateway_schedule_cleanup(struct handshakes *handshakes, struct link *tcp_link) {
    if (link_get_tcp_state(tcp_link)->gateway != NULL)
        set_busy(handshakes, get_gateway(tcp_link), true);
}

/* Creates and activates sessions for the next `count` ports of the oldest open request, and fills in `grants`. Returns
 * 0, or the reason why fewer were granted. */
static Wire__Reason admit_ports(struct handshakes *handshakes, struct gateway *gateway, struct grant *grants,
                                size_t count) {
    struct port_range *range = &gateway->open_requests[0];
    struct session_ref refs[MAX_GRANTS_PER_BATCH];
    uint8_t keys[MAX_GRANTS_PER_BATCH][SUITE_MAX_KEY_BYTES];
    randombytes_buf(keys, count * sizeof keys[0]);
    for (size_t i = 0; i < count; i++) {
        grants[i] = (struct grant){.port = range->first_port + range->granted_count + (uint32_t)i};
        memcpy(grants[i].key, keys[i], sizeof keys[i]);
    }
    size_t created_count =
        count == 0 ? 0
                   : session_create_ports(handshakes->sessions, gateway->tcp_link, grants, count, range->count, refs);
    sodium_memzero(keys, sizeof keys);
    Wire__Reason reason;
    size_t live_count = claim_addresses(handshakes->router, refs, created_count, &reason);
    for (size_t i = 0; i < live_count; i++)
        gateway->ports.min_session_index = MIN(gateway->ports.min_session_index, refs[i].index);
    for (size_t i = live_count; i < created_count; i++)
        session_free(handshakes->sessions, &refs[i]);
    range->granted_count += (uint32_t)live_count;
    gateway->ports.count += (uint32_t)live_count;
    return reason == 0 && created_count < count ? WIRE__REASON__MEMORY_FULL : reason;
}

static void send_grants(struct sessions *sessions, const struct session_ref *control, const struct grant *grants,
                        size_t count) {
    Wire__Grant wire_grants[MAX_GRANTS_PER_BATCH], *grant_pointers[MAX_GRANTS_PER_BATCH];
    for (size_t i = 0; i < count; i++) {
        wire_grants[i] = grant_to_wire(&grants[i], suite_find_by_id(session_get_data_suite(control)));
        grant_pointers[i] = &wire_grants[i];
    }
    Wire__Grants message = WIRE__GRANTS__INIT;
    message.n_grants = count;
    message.grants = grant_pointers;
    emit_control(sessions, control, CONTROL(GRANTS, .grants = &message), SEND_CLASS_RESPONSE);
}

/* Sends Opened for the oldest open request, with the refusal `reason` if that is not 0, and dequeues the request. */
static void finish_range(struct handshakes *handshakes, struct gateway *gateway, const struct session_ref *control,
                         Wire__Reason reason) {
    struct refusal refusal = refusal_from_reason(reason);
    Wire__Refusal wire = refusal_to_wire(&refusal);
    Wire__Opened opened = WIRE__OPENED__INIT;
    opened.first_port = gateway->open_requests[0].first_port;
    opened.granted = gateway->open_requests[0].granted_count;
    opened.refusal = reason != 0 ? &wire : NULL;
    handshakes->context->stats.handshakes_refused[reason] += reason != 0;
    emit_control(handshakes->sessions, control, CONTROL(OPENED, .opened = &opened), SEND_CLASS_RESPONSE);
    memmove(gateway->open_requests, gateway->open_requests + 1,
            --gateway->open_count * sizeof gateway->open_requests[0]);
    set_busy(handshakes, gateway, gateway->open_count > 0);
}

/* Returns whether a batch of Grants can be sent immediately. A Grant must not be held, because its session can receive
 * messages at once and they would arrive before it. Grants must also not outpace the eviction of the sessions that they
 * replace, which no quota counts. */
static bool may_grant(const struct sessions *sessions, const struct session_ref *control) {
    const struct transient_state *transient = transient_state_find(sessions, control);
    return link_get_queued_bytes(control->link) < GRANTS_BACKLOG_BYTES &&
           sessions_get_due_count(sessions) < MAX_DUE_SESSIONS &&
           (transient == NULL || STAILQ_EMPTY(&transient->held_records)) &&
           flow_has_capacity(&control->session->sent, CONTROL_MAX_BYTES,
                             session_get_block_limit(sessions, control) - FLOW_RESERVE_BLOCKS);
}

/* Grants the next batch of ports. Returns false if the gateway cannot be served now. */
static bool grant_port_batch(struct handshakes *handshakes, struct gateway *gateway) {
    struct session_ref control = session_get(handshakes->sessions, gateway->tcp_link->session);
    if (control.link->ending || handshakes->context->state != RUN_SERVING || !may_grant(handshakes->sessions, &control))
        return false;
    const struct port_range *range = &gateway->open_requests[0];
    uint32_t granted_before = range->granted_count;
    struct grant grants[MAX_GRANTS_PER_BATCH];
    Wire__Reason reason =
        admit_ports(handshakes, gateway, grants, MIN(range->count - granted_before, (uint32_t)MAX_GRANTS_PER_BATCH));
    if (range->granted_count > granted_before)
        send_grants(handshakes->sessions, &control, grants, range->granted_count - granted_before);
    sodium_memzero(grants, sizeof grants);
    if (reason != 0 || range->granted_count == range->count)
        finish_range(handshakes, gateway, &control, reason);
    inbox_drain(handshakes->router);
    return true;
}

/* Ends a batch of a disconnected gateway's port sessions. Frees `gateway` and releases its link once none remain. */
static void remove_port_batch(struct handshakes *handshakes, struct gateway *gateway) {
    struct sessions *sessions = handshakes->sessions;
    struct link *tcp_link = gateway->tcp_link;
    for (size_t i = 0; i < MAX_SLOTS_PER_BATCH && gateway->ports.count > 0; i++) {
        struct session_ref ref =
            session_get(sessions, table_find_next(&sessions->table, gateway->ports.min_session_index));
        gateway->ports.min_session_index = ref.index + 1;
        if (ref.link == tcp_link)
            session_end(sessions, &ref, tcp_connection_get_end_reason(tcp_link));
    }
    if (gateway->ports.count > 0)
        return;
    set_busy(handshakes, gateway, false);
    block_queue_consume(&gateway->ports.rekey_queue, &sessions->context->pool, gateway->ports.rekey_queue.bytes);
    budget_free(gateway, sizeof *gateway);
    link_get_tcp_state(tcp_link)->gateway = NULL;
    registry_release_identity(sessions_get_registry(sessions), tcp_link->identity);
    link_release(handshakes->transport, tcp_connection_get_index(tcp_link));
}

bool gateway_process_pending(struct handshakes *handshakes) {
    bool made_progress = false;
    for (struct gateway *gateway = LIST_FIRST(&handshakes->busy_gateways), *next; gateway != NULL; gateway = next) {
        next = LIST_NEXT(gateway, busy_entry);
        if (gateway->tcp_link->session != TABLE_NONE) {
            made_progress |= grant_port_batch(handshakes, gateway);
        } else {
            remove_port_batch(handshakes, gateway);
            made_progress = true;
        }
    }
    return made_progress;
}

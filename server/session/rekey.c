#include "server/session/rekey.h"

#include "server/session/emit.h"
#include "server/session/keys.h"
#include "server/session/lifecycle.h"
#include "server/session/renewal.h"
#include "server/session/report.h"

enum {
    MAX_DUE_PER_CALL = 256,
    MAX_OFFERS_PER_RECORD = 64,
    BYTES_PER_OFFER = 256, /* share of limits.queue: about the size of its key, Grant and Switch response */
};

struct transient_state *rekey_offer_key(struct sessions *sessions, const struct session_ref *ref, struct grant *grant) {
    struct transient_state *transient = transient_state_find_or_create(sessions, ref);
    if (transient == NULL)
        return NULL;
    /* Each offer has a distinct id, so that a Switch to a withdrawn offer is detected. */
    unsigned generation =
        transient->key_state == SECONDARY_KEY_OFFERED ? transient->generation : ref->session->generation;
    do
        generation = generation % SESSION_GENERATIONS + 1;
    while (generation == ref->session->generation);
    transient_state_drop_key(sessions, ref, transient);

    *grant = (struct grant){.session = session_make_id(generation, ref->index)};
    randombytes_buf(grant->key, sizeof grant->key);
    if (!session_init_key(sessions, ref, ALLOC_ESSENTIAL, grant, transient->key)) {
        transient_state_free_if_empty(sessions, ref);
        return NULL;
    }
    transient->key_state = SECONDARY_KEY_OFFERED;
    if (session_is_gateway_port(ref))
        link_get_tcp_state(ref->link)->gateway->offer_count++;
    transient->generation = (uint8_t)generation;
    transient->key_expires_ms = link_is_tcp(ref->link) ? 0
                                                       : context_now_ms(sessions->context) +
                                                             sessions_get_settings(sessions)->handshake_timeout_ms;
    return transient;
}

static bool has_offered_key(const struct sessions *sessions, const struct session_ref *ref) {
    const struct transient_state *transient = transient_state_find(sessions, ref);
    return transient != NULL && transient->key_state == SECONDARY_KEY_OFFERED;
}

/* Offers new keys to `count` ports of one gateway, and sends their Grants in one record. */
static void offer_to_gateway(struct sessions *sessions, const struct session_ref *ports, size_t count) {
    struct grant grants[MAX_OFFERS_PER_RECORD];
    Wire__Grant wire_grants[MAX_OFFERS_PER_RECORD], *grant_pointers[MAX_OFFERS_PER_RECORD];
    size_t created_count = 0;
    for (const struct session_ref *port = ports; port < ports + count; port++) {
        if (has_offered_key(sessions, port))
            continue;
        if (rekey_offer_key(sessions, port, &grants[created_count]) == NULL) {
            port->session->rekey_requested = false; /* so that its next record, or the sweep, retries */
            continue;
        }
        grants[created_count].port = port->port;
        grants[created_count].rekeyed_session = session_make_id(port->session->generation, port->index);
        wire_grants[created_count] = grant_to_wire(&grants[created_count], port->suite);
        grant_pointers[created_count] = &wire_grants[created_count];
        created_count++;
    }
    if (created_count > 0) {
        Wire__Grants message = WIRE__GRANTS__INIT;
        message.n_grants = created_count;
        message.grants = grant_pointers;
        struct session_ref control = session_get(sessions, ports->link->session);
        emit_control(sessions, &control, CONTROL(GRANTS, .grants = &message), SEND_CLASS_RESPONSE);
    }
    sodium_memzero(grants, count * sizeof *grants);
}

/* Offers a key to a gateway port immediately, or sends Renew to any other client, unless a key is already offered. */
static void start_rekey(struct sessions *sessions, const struct session_ref *ref) {
    ref->session->rekey_requested = true;
    if (!link_is_tcp(ref->link))
        ref->link->rekey_requested = true;
    if (has_offered_key(sessions, ref))
        return;
    if (session_is_gateway_port(ref))
        offer_to_gateway(sessions, ref, 1);
    else
        emit_control(sessions, ref, CONTROL(RENEW, .renew = &(Wire__Empty)WIRE__EMPTY__INIT), SEND_CLASS_URGENT);
}

void rekey_offer_queued_ports(struct sessions *sessions, struct link *tcp_link) {
    struct gateway_ports *ports = link_get_tcp_state(tcp_link)->gateway;
    if (ports->offer_count + MAX_OFFERS_PER_RECORD > sessions_get_settings(sessions)->max_queue / BYTES_PER_OFFER)
        return;
    struct session_ref refs[MAX_OFFERS_PER_RECORD];
    size_t count = 0;
    for (size_t i = 0; i < MAX_DUE_PER_CALL && ports->rekey_queue.bytes > 0 && count < MAX_OFFERS_PER_RECORD; i++) {
        uint32_t index = load_be32(ports->rekey_queue.head->bytes + ports->rekey_queue.head->start);
        block_queue_consume(&ports->rekey_queue, &sessions->context->pool, sizeof index);
        struct session_ref *ref = &refs[count];
        count += session_find(sessions, index, ref) && ref->link == tcp_link && session_is_live(ref) &&
                 ref->session->rekey_requested;
    }
    offer_to_gateway(sessions, refs, count);
}

/* A port that cannot be queued keeps `rekey_requested` clear, and the sweep retries it. Closed ports stay in the queue
 * until they are dequeued, so its length must be bounded. */
void rekey_request(struct sessions *sessions, const struct session_ref *ref) {
    if (!session_is_gateway_port(ref)) {
        start_rekey(sessions, ref);
        return;
    }
    struct gateway_ports *ports = link_get_tcp_state(ref->link)->gateway;
    if (ref->session->rekey_requested || ports->rekey_queue.bytes / sizeof ref->index >= 2 * (size_t)ports->count)
        return;
    uint8_t *destination =
        block_queue_reserve(&ports->rekey_queue, &sessions->context->pool, sizeof ref->index, ALLOC_ESSENTIAL);
    if (destination == NULL)
        return;
    store_be32(destination, ref->index);
    ref->session->rekey_requested = true;
    rekey_offer_queued_ports(sessions, ref->link);
}

static void swap_bytes(void *a, void *b, size_t size) {
    for (uint8_t *x = a, *y = b; size-- > 0; x++, y++) {
        uint8_t byte = *x;
        *x = *y;
        *y = byte;
    }
}

/* Installs the offered key and its identity, if any. The old key, counters and identity move to `transient`. */
static void switch_to_offered_key(struct sessions *sessions, const struct session_ref *ref,
                                  struct transient_state *transient) {
    struct session *session = ref->session;
    unsigned generation = transient->generation;
    seal_flush(sessions);
    swap_bytes(session->key, transient->key, session_get_key_size(ref->suite));
    transient->key_state = SECONDARY_KEY_RETIRED;
    if (session_is_gateway_port(ref))
        link_get_tcp_state(ref->link)->gateway->offer_count--;
    transient->generation = session->generation;
    transient->received = session->received;
    transient->key_expires_ms = context_now_ms(sessions->context) + FLOW_OLD_KEY_GRACE_MS;
    session_reset_key_state(sessions, ref, generation);
    if (transient->has_identity) {
        registry_swap_identities(sessions_get_registry(sessions), &ref->link->identity, &transient->identity);
        report_last_seen(sessions, ref->link);
    }
    link_cache_policy_features(sessions, ref->link);
}

void rekey_handle_switch(struct sessions *sessions, const struct session_ref *ref, uint32_t id) {
    struct transient_state *transient = transient_state_find(sessions, ref);
    Wire__Reason reason = 0;
    if (transient != NULL &&
        transient->has_identity) /* the offer may predate a credential renewal that removed rights */
        renewal_apply(sessions, &transient->identity);
    if (transient == NULL || transient->key_state != SECONDARY_KEY_OFFERED ||
        id != session_make_id(transient->generation, ref->index))
        reason = WIRE__REASON__BAD_RENEWAL;
    else if (transient->has_identity)
        reason = session_check_authorization(sessions, transient->identity, session_get_data_suite(ref));
    if (reason != 0) {
        session_close(sessions, ref, reason);
        return;
    }
    /* Over UDP this acknowledgement may be lost. The client then retransmits its Switch and gets a response under the
     * new key. */
    if (!emit_control(sessions, ref, CONTROL(SWITCH_KEY, .switch_key = id), SEND_CLASS_URGENT) &&
        link_is_tcp(ref->link))
        return;
    switch_to_offered_key(sessions, ref, transient);
    if (link_is_tcp(ref->link)) {
        transient_state_drop_key(sessions, ref, transient);
    } else {
        transient->replay_window = *link_get_replay_window(ref->link);
        *link_get_replay_window(ref->link) = 0;
        ref->link->rekey_requested = false;
        pending_remove(&sessions->shared->pending, ref->index, true);
    }
    sessions->context->stats.rekeys++;
    if (session_is_gateway_port(ref))
        rekey_offer_queued_ports(sessions, ref->link);
    emit_held_records(sessions, ref);
    transient_state_free_if_empty(sessions, ref);
    renewal_send_profile(sessions, ref);
}

void sessions_process_due(struct sessions *sessions) {
    for (size_t i = 0; i < MAX_DUE_PER_CALL && sessions_get_due_count(sessions) > 0; i++) {
        uint32_t index = load_be32(sessions->due.head->bytes + sessions->due.head->start);
        block_queue_consume(&sessions->due, &sessions->context->pool, sizeof index);
        struct session_ref ref;
        if (!session_find(sessions, index, &ref) || !session_is_live(&ref))
            continue;
        if (session_is_replaced(ref.session))
            session_close(sessions, &ref, WIRE__REASON__REPLACED);
        else if (ref.session->rekey_requested) /* half of its key's block limit is used, so bypass the offer queue */
            start_rekey(sessions, &ref);
    }
}

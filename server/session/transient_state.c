#include "server/session/transient_state.h"

#include "server/session/keys.h"

static const size_t strides[] = {sizeof(struct transient_state) + SUITE_MAX_KEY_BYTES +
                                     sizeof(uint64_t), /* for a key group index */
                                 sizeof(struct transient_state) + SUITE_MAX_STORED_BYTES};

bool transient_states_init(struct sessions *sessions) {
    return table_init(&sessions->transient_states, 0, sessions->shared->worker_shift, strides, COUNT_OF(strides)) &&
           index_init(&sessions->transient_state_index, 4);
}

struct transient_state *transient_state_find(const struct sessions *sessions, const struct session_ref *ref) {
    if (!ref->session->has_transient_state)
        return NULL;
    for (const uint64_t *entry = index_seek(&sessions->transient_state_index, prng_mix(ref->index));; entry++) {
        struct transient_state *transient = table_get_slot(&sessions->transient_states, index_get_value(entry));
        if (transient->session_index == ref->index)
            return transient;
    }
}

struct transient_state *transient_state_find_or_create(struct sessions *sessions, const struct session_ref *ref) {
    if (ref->session->has_transient_state)
        return transient_state_find(sessions, ref);
    uint32_t index =
        index_alloc_slot(&sessions->transient_state_index, prng_mix(ref->index), &sessions->transient_states,
                         ref->suite->stored_bytes > SUITE_MAX_KEY_BYTES, ALLOC_ESSENTIAL);
    if (index == TABLE_NONE)
        return NULL;
    struct transient_state *transient = table_get_slot(&sessions->transient_states, index);
    *transient =
        (struct transient_state){.session_index = ref->index, .index = index, .generation = ref->session->generation};
    STAILQ_INIT(&transient->held_records);
    ref->session->has_transient_state = true;
    return transient;
}

bool transient_state_hold_record(struct sessions *sessions, const struct session_ref *ref,
                                 const struct held_record *header, const uint8_t *plaintext,
                                 enum alloc_priority priority) {
    size_t bytes = sizeof *header + header->length;
    struct transient_state *transient = transient_state_find_or_create(sessions, ref);
    struct held_record *held = transient == NULL ? NULL : budget_alloc(bytes, priority);
    if (held == NULL)
        return false;
    *held = *header;
    memcpy(held->plaintext, plaintext, header->length);
    STAILQ_INSERT_TAIL(&transient->held_records, held, next);
    if (transient->held_bytes == 0)
        transient->held_progress_ms = context_now_ms(sessions->context);
    transient->held_bytes += bytes;
    backlog_charge(sessions->transport, ref->link, bytes);
    if (link_is_tcp(ref->link))
        link_get_tcp_state(ref->link)->held_bytes += (uint32_t)bytes;
    return true;
}

void transient_state_pop_record(struct sessions *sessions, const struct session_ref *ref,
                                struct transient_state *transient) {
    struct held_record *held = STAILQ_FIRST(&transient->held_records);
    size_t bytes = sizeof *held + held->length;
    STAILQ_REMOVE_HEAD(&transient->held_records, next);
    transient->held_bytes -= bytes;
    transient->held_progress_ms = context_now_ms(sessions->context);
    backlog_refund(sessions->transport, ref->link, bytes);
    if (link_is_tcp(ref->link))
        link_get_tcp_state(ref->link)->held_bytes -= (uint32_t)bytes;
    sodium_memzero(held, bytes); /* it may be a Grant, which contains a key */
    budget_free(held, bytes);
}

void transient_state_discard_records(struct sessions *sessions, const struct session_ref *ref,
                                     struct transient_state *transient) {
    sessions->context->stats.bytes_discarded += transient->held_bytes;
    while (!STAILQ_EMPTY(&transient->held_records))
        transient_state_pop_record(sessions, ref, transient);
}

void transient_state_drop_key(struct sessions *sessions, const struct session_ref *ref,
                              struct transient_state *transient) {
    if (transient->key_state == SECONDARY_KEY_NONE)
        return;
    if (transient->key_state == SECONDARY_KEY_OFFERED && !link_is_tcp(ref->link))
        pending_remove(&sessions->shared->pending, ref->index, false);
    if (transient->key_state == SECONDARY_KEY_OFFERED && session_is_gateway_port(ref))
        link_get_tcp_state(ref->link)->gateway->offer_count--;
    if (transient->has_identity)
        registry_release_identity(sessions_get_registry(sessions), transient->identity);
    session_wipe_key(sessions, ref->suite, transient->key);
    transient->key_state = SECONDARY_KEY_NONE;
    transient->has_identity = false;
}

void transient_state_free(struct sessions *sessions, const struct session_ref *ref) {
    struct transient_state *transient = transient_state_find(sessions, ref);
    if (transient == NULL)
        return;
    transient_state_drop_key(sessions, ref, transient);
    transient_state_discard_records(sessions, ref, transient);
    index_remove(&sessions->transient_state_index, prng_mix(ref->index), transient->index);
    table_free_slot(&sessions->transient_states, transient->index);
    ref->session->has_transient_state = false;
}

void transient_state_free_if_empty(struct sessions *sessions, const struct session_ref *ref) {
    const struct transient_state *transient = transient_state_find(sessions, ref);
    if (transient != NULL && transient->key_state == SECONDARY_KEY_NONE && STAILQ_EMPTY(&transient->held_records))
        transient_state_free(sessions, ref);
}

void transient_state_expire_key(struct sessions *sessions, uint32_t index) {
    struct transient_state *transient = table_get_slot(&sessions->transient_states, index);
    struct session_ref ref = session_get(sessions, transient->session_index);
    /* Until a record arrives under the new key, the client may not have received the acknowledgement of its Switch. */
    bool still_in_use = transient->key_state == SECONDARY_KEY_RETIRED && ref.session->received.next_sequence == 0;
    uint64_t extension_ms = still_in_use ? sessions_get_settings(sessions)->stall_timeout_ms : 0;
    if (transient->key_expires_ms != 0 && transient->key_expires_ms + extension_ms <= context_now_ms(sessions->context))
        transient_state_drop_key(sessions, &ref, transient);
    transient_state_free_if_empty(sessions, &ref);
}

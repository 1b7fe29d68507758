#include "server/session/session.h"

#include "server/session/transient_state.h"

bool shared_sessions_init(struct shared_sessions *shared, unsigned worker_count) {
    shared->worker_shift = TABLE_INDEX_BITS;
    while (worker_count > 1U << (TABLE_INDEX_BITS - shared->worker_shift))
        shared->worker_shift--;
    pthread_mutex_init(&shared->quota_evictions.lock, NULL);
    /* Initialize every member even if an earlier one fails, so that all can be destroyed. */
    bool succeeded = registry_init(&shared->registry);
    succeeded &= key_groups_init(&shared->key_groups, &shared->registry);
    return pending_init(&shared->pending) && succeeded;
}

void shared_sessions_destroy(struct shared_sessions *shared) {
    pthread_mutex_destroy(&shared->quota_evictions.lock);
    pending_destroy(&shared->pending);
    key_groups_destroy(&shared->key_groups);
    registry_destroy(&shared->registry);
}

static uint32_t get_block_limit(const struct sessions *sessions, const struct suite *suite) {
    return (uint32_t)MIN(suite->block_limit, sessions_get_settings(sessions)->block_limit);
}

bool sessions_init(struct sessions *sessions, struct shared_sessions *shared, struct transport *transport) {
    unsigned worker_index = transport->context->worker_index;
    sessions->context = transport->context;
    sessions->transport = transport;
    sessions->shared = shared;
    sessions->suspension.checked_ms = context_now_ms(sessions->context);
    transport->registry = &shared->registry;
    shared->by_worker[worker_index] = sessions;
    for (unsigned id = SUITE_SCHEME1; id < SUITE_ID_END; id++) {
        const struct suite *suite = suite_get_relay_variant(suite_find_by_id(id));
        sessions->suites[id] = (struct suite_state){*suite, get_block_limit(sessions, suite) / 2 - 1,
                                                    sessions->unsealed[id], sessions->unsealed[id] + BATCH_RECORDS};
    }
    size_t strides[SESSION_CLASSES];
    for (unsigned class_id = 0; class_id < SESSION_CLASSES; class_id++) {
        unsigned id = class_id % SESSION_CLASS_RUNS;
        const struct suite *suite = &sessions->suites[id == SESSION_CLASS_CONTROL ? SUITE_CHACHA20POLY1305 : id].suite;
        sessions->classes[class_id].suite = suite;
        sessions->classes[class_id].block_limit = get_block_limit(sessions, suite);
        strides[class_id] = session_get_slot_size(suite, class_id >= SESSION_CLASS_RUNS);
    }
    return table_init(&sessions->table, worker_index << shared->worker_shift, shared->worker_shift, strides,
                      SESSION_CLASSES) &&
           transient_states_init(sessions);
}

void sessions_destroy(struct sessions *sessions) {
    if (sessions->context == NULL)
        return;
    block_queue_consume(&sessions->due, &sessions->context->pool, sessions->due.bytes);
    if (sessions->asleep.bits != NULL)
        budget_free(sessions->asleep.bits, sessions->asleep.word_count * sizeof(uint64_t));
    index_destroy(&sessions->transient_state_index);
    table_destroy(&sessions->transient_states);
    table_destroy(&sessions->table);
}

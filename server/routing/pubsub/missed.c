#include "server/routing/pubsub/missed.h"

#include "server/session/emit.h"

/* An index entry stores UNKNOWN_MORE_FLAG and a count that saturates at MAX_COUNT. */
enum {
    UNKNOWN_MORE_FLAG = 1 << (TABLE_INDEX_BITS - 1),
    MAX_COUNT = UNKNOWN_MORE_FLAG - 1,
    MAX_SESSIONS_PER_TICK = 4096
};

bool missed_init(struct missed_counts *missed) {
    missed->gap_cursor = TABLE_NONE;
    return index_init(&missed->counts, 6);
}

void missed_destroy(struct missed_counts *missed) {
    index_destroy(&missed->counts);
}

static uint64_t *find_entry(const struct missed_counts *missed, uint32_t session) {
    uint64_t hash = session_hash_index(session), *entry = index_seek(&missed->counts, hash);
    return index_entry_matches(entry, hash) ? entry : NULL;
}

/* Returns the entry of `session`, creating it if needed. If allocation fails, returns NULL and flags a gap for all
 * subscribers. */
static uint64_t *find_or_add_entry(struct missed_counts *missed, uint32_t session) {
    uint64_t *entry = find_entry(missed, session);
    if (entry != NULL)
        return entry;
    if (number_set_add(&missed->sessions, session, ALLOC_ESSENTIAL) &&
        index_insert(&missed->counts, session_hash_index(session), 0, ALLOC_ESSENTIAL))
        return find_entry(missed, session);
    number_set_remove(&missed->sessions, session);
    missed->has_gap = true;
    return NULL;
}

void missed_add_count(struct missed_counts *missed, uint32_t session, uint32_t copy_count) {
    uint64_t *entry = find_or_add_entry(missed, session);
    if (entry != NULL)
        index_set_value(entry,
                        index_get_value(entry) + MIN(copy_count, MAX_COUNT - (index_get_value(entry) & MAX_COUNT)));
}

void missed_remove_session(struct missed_counts *missed, uint32_t session) {
    const uint64_t *entry = find_entry(missed, session);
    if (entry == NULL)
        return;
    index_remove(&missed->counts, session_hash_index(session), index_get_value(entry));
    number_set_remove(&missed->sessions, session);
}

bool missed_notify_slow_path(struct missed_counts *missed, struct sessions *sessions, const struct session_ref *to) {
    const uint64_t *entry = find_entry(missed, to->index);
    if (entry == NULL)
        return true;
    /* Hysteresis: a nearly full queue would otherwise alternate between MISSED records and publications. */
    if (link_get_backlog_bytes(to->link) > sessions_get_settings(sessions)->max_queue / 2)
        return false;
    uint8_t plaintext[MISSED_BYTES];
    uint32_t count = index_get_value(entry) & MAX_COUNT;
    bool has_unknown_more = index_get_value(entry) & UNKNOWN_MORE_FLAG || count == MAX_COUNT;
    store_be32(plaintext, count);
    struct outgoing_record record = {plaintext, sizeof plaintext, FRAME_MISSED,
                                     has_unknown_more ? MISSED_UNKNOWN_MORE : 0};
    if (emit_record(sessions, to, record, SEND_CLASS_MESSAGE) != NOTICE_NONE)
        return false;
    missed_remove_session(missed, to->index);
    return true;
}

/* After a gap, sets UNKNOWN_MORE_FLAG for the next batch of subscribers. */
static void mark_gap(struct missed_counts *missed, const struct filters *filters) {
    if (missed->gap_cursor == TABLE_NONE && atomic_exchange(&missed->has_gap, false))
        missed->gap_cursor = 0;
    for (size_t i = 0; i < MAX_SESSIONS_PER_TICK && missed->gap_cursor != TABLE_NONE; i++) {
        uint32_t session = number_set_find_next(&filters->subscribers, missed->gap_cursor);
        uint64_t *entry = session != UINT32_MAX ? find_or_add_entry(missed, session) : NULL;
        if (entry != NULL)
            index_set_value(entry, index_get_value(entry) | UNKNOWN_MORE_FLAG);
        missed->gap_cursor = session != UINT32_MAX ? session + 1 : TABLE_NONE;
    }
}

void missed_notify_batch(struct missed_counts *missed, struct sessions *sessions, const struct filters *filters) {
    mark_gap(missed, filters);
    for (size_t i = 0; i < MAX_SESSIONS_PER_TICK; i++) {
        uint32_t session = number_set_find_next(&missed->sessions, missed->cursor);
        missed->cursor = session + 1;
        if (session == UINT32_MAX)
            return;
        struct session_ref to = session_get(sessions, session);
        if (!to.link->asleep && !to.link->ending)
            missed_notify_slow_path(missed, sessions, &to);
    }
}

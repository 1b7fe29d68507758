#include "server/session/quota_eviction.h"

#include "server/session/emit.h"
#include "server/session/lifecycle.h"

enum {
    PING_AFTER_IDLE_MS = 500,   /* idle time after which a link is pinged */
    PING_TIMEOUT_MS = 3500,     /* time that it has to respond */
    MARK_LIFETIME_MS = 10000,   /* measured from the name's last refusal */
    CANDIDATE_WAIT_MS = 400,    /* time for the sweeps to find a link that has been idle longer */
    CANDIDATE_EXPIRY_MS = 2000, /* a candidate that is not visited again within this time is dropped */
};

enum eviction_action { ACTION_NONE, ACTION_PING, ACTION_EVICT };

static struct quota_eviction_entry *get_entry(struct quota_eviction_table *table, const struct link *link) {
    return &table->entries[link->identity.name % QUOTA_EVICTION_SLOTS];
}

static bool is_name_marked(const struct quota_eviction_entry *entry, const struct sessions *sessions,
                           const struct link *link) {
    return entry->name_index == link->identity.name && entry->name_hash == link_get_name(sessions, link)->hash &&
           context_now_ms(sessions->context) < entry->last_refused_ms + MARK_LIFETIME_MS;
}

/* After MARK_LIFETIME_MS another name may take over an entry, so one name cannot hold a shared entry indefinitely. */
bool quota_eviction_request(struct sessions *sessions, const struct link *link, bool is_confirmed) {
    struct quota_eviction_table *table = &sessions->shared->quota_evictions;
    struct quota_eviction_entry *entry = get_entry(table, link);
    uint64_t now_ms = context_now_ms(sessions->context);
    bool has_sleeper = false;
    pthread_mutex_lock(&table->lock);
    if (is_name_marked(entry, sessions, link)) {
        entry->last_refused_ms = now_ms;
        entry->eviction_pending = true;
        entry->sleeper_eviction_pending |= is_confirmed;
        has_sleeper = entry->has_sleeper;
    } else if (entry->first_refused_ms == 0 || now_ms >= entry->first_refused_ms + MARK_LIFETIME_MS) {
        *entry = (struct quota_eviction_entry){.name_index = link->identity.name,
                                               .name_hash = link_get_name(sessions, link)->hash,
                                               .first_refused_ms = now_ms,
                                               .last_refused_ms = now_ms};
    }
    table->active_until_ms = now_ms + MARK_LIFETIME_MS;
    pthread_mutex_unlock(&table->lock);
    return has_sleeper;
}

/* Chooses the action for `link`, whose name is marked in `entry`, and updates the candidate. Requires the table's
 * lock. */
static enum eviction_action choose_action(struct quota_eviction_entry *entry, const struct link *link, uint64_t now_ms,
                                          uint64_t idle_ms) {
    entry->has_sleeper |= link->sleeper;
    if (link->sleeper && !entry->sleeper_eviction_pending)
        return ACTION_NONE;
    uint64_t last_received_ms = now_ms - MIN(idle_ms, now_ms);
    bool ping_timed_out =
        link->asleep || now_ms >= MAX(entry->first_refused_ms, last_received_ms) + PING_AFTER_IDLE_MS + PING_TIMEOUT_MS;
    /* A client that is merely too busy to read is not evicted: its host still sends TCP ACKs. */
    if (!ping_timed_out || !entry->eviction_pending ||
        (link_is_tcp(link) && tcp_connection_get_unacked_ms(link) < PING_TIMEOUT_MS))
        return ACTION_PING;
    if (entry->candidate == link && now_ms < entry->candidate_found_ms + CANDIDATE_EXPIRY_MS) {
        if (now_ms < entry->candidate_found_ms + CANDIDATE_WAIT_MS)
            return ACTION_NONE;
        entry->candidate = NULL;
        entry->eviction_pending = entry->sleeper_eviction_pending = false;
        return ACTION_EVICT;
    }
    if (entry->candidate == NULL || last_received_ms < entry->candidate_last_received_ms ||
        now_ms >= entry->candidate_found_ms + CANDIDATE_EXPIRY_MS) {
        entry->candidate = link;
        entry->candidate_last_received_ms = last_received_ms;
        entry->candidate_found_ms = now_ms;
    }
    return ACTION_NONE;
}

bool quota_eviction_check_link(struct sessions *sessions, struct link *link, uint64_t idle_ms) {
    struct quota_eviction_table *table = &sessions->shared->quota_evictions;
    uint64_t now_ms = context_now_ms(sessions->context);
    if (now_ms >= atomic_load_explicit(&table->active_until_ms, memory_order_relaxed) ||
        (idle_ms < PING_AFTER_IDLE_MS && !link->asleep))
        return false;
    struct quota_eviction_entry *entry = get_entry(table, link);
    pthread_mutex_lock(&table->lock);
    enum eviction_action action =
        is_name_marked(entry, sessions, link) ? choose_action(entry, link, now_ms, idle_ms) : ACTION_NONE;
    pthread_mutex_unlock(&table->lock);
    if (action == ACTION_NONE)
        return false;
    struct session_ref ref = session_get(sessions, link->session);
    if (action == ACTION_EVICT)
        session_close(sessions, &ref, WIRE__REASON__TIMEOUT);
    else if (link_get_backlog_bytes(link) == 0 &&
             flow_has_capacity(&ref.session->sent, 0, session_get_block_limit(sessions, &ref) - FLOW_RESERVE_BLOCKS))
        emit_control(sessions, &ref, CONTROL(PING, .ping = now_ms), SEND_CLASS_URGENT);
    return action == ACTION_EVICT;
}

#include "server/session/pending.h"

#include "common/prng.h"

struct pending_entry {
    struct pending_keys keys;
    uint32_t response_size;
    bool counts_toward_limits, has_multiple_paths;
    bool replayed; /* it counts against its name's limit for replays */
    uint8_t response[];
};

/* Only a response with a large ticket needs the second size class. */
static const size_t strides[] = {sizeof(struct pending_entry) + WELCOME_MAX_BYTES,
                                 sizeof(struct pending_entry) + FRAME_MAX_UNSEALED_BYTES};

bool pending_init(struct pending_handshakes *pending) {
    pthread_mutex_init(&pending->lock, NULL);
    /* Fault these pages in now, so that memory measurements do not attribute them to the first clients. */
    explicit_bzero(&pending->confirmed_hellos, sizeof pending->confirmed_hellos);
    return table_init(&pending->entries, 0, 22, strides, COUNT_OF(strides)) && index_init(&pending->by_ephemeral, 2) &&
           index_init(&pending->by_session, 2);
}

void pending_destroy(struct pending_handshakes *pending) {
    fair_share_destroy(&pending->by_source);
    index_destroy(&pending->by_session);
    index_destroy(&pending->by_ephemeral);
    table_destroy(&pending->entries);
    pthread_mutex_destroy(&pending->lock);
}

/* Allocates and indexes an uninitialized entry for a response of `size` bytes. Returns NULL if out of memory. */
static struct pending_entry *insert_entry(struct pending_handshakes *pending, struct pending_keys keys, size_t size,
                                          enum alloc_priority priority) {
    uint32_t index = table_alloc_slot(&pending->entries, size > WELCOME_MAX_BYTES, priority);
    if (index == TABLE_NONE)
        return NULL;
    if (index_insert(&pending->by_ephemeral, keys.ephemeral, index, priority)) {
        if (index_insert(&pending->by_session, prng_mix(keys.session_index), index, priority))
            return table_get_slot(&pending->entries, index);
        index_remove(&pending->by_ephemeral, keys.ephemeral, index);
    }
    table_free_slot(&pending->entries, index);
    return NULL;
}

static bool has_capacity(const struct pending_handshakes *pending, const struct settings *settings, uint64_t source) {
    struct resource_usage usage = {pending->by_source.total, settings->pending_total - settings->pending_total / 4,
                                   settings->pending_total};
    return fair_share_get_charged(&pending->by_source, source_to_quota_owner(source)) < settings->pending_per_source &&
           fair_share_may_charge(&pending->by_source, source_to_quota_owner(source), 1, usage);
}

bool pending_has_capacity(struct pending_handshakes *pending, const struct settings *settings, uint64_t source) {
    pthread_mutex_lock(&pending->lock);
    bool allowed = has_capacity(pending, settings, source);
    pthread_mutex_unlock(&pending->lock);
    return allowed;
}

/* Returns the counter of the pending sessions that `name` has from replayed HELLOs if `replayed`, or else from fresh
 * ones. */
static uint16_t *get_name_counter(struct pending_handshakes *pending, uint64_t name, bool replayed) {
    return &pending->by_name[(name ^ replayed) % PENDING_COUNTERS];
}

static bool is_replay(const struct pending_handshakes *pending, uint64_t ephemeral) {
    return replay_cache_contains(&pending->confirmed_hellos, ephemeral) ||
           replay_cache_contains(&pending->unconfirmed_hellos, ephemeral);
}

static bool has_replay_capacity(const struct pending_handshakes *pending, const struct settings *settings,
                                uint64_t source) {
    return 2 * pending->by_source.total < settings->pending_total &&
           2 * fair_share_get_charged(&pending->by_source, source_to_quota_owner(source)) <
               settings->pending_per_source;
}

/* Moves `entry`, whose HELLO has arrived again, to its name's replay counter, unless that counter is at its limit. */
static void mark_replayed(struct pending_handshakes *pending, const struct settings *settings,
                          struct pending_entry *entry) {
    uint16_t *replay_count = get_name_counter(pending, entry->keys.name, true);
    if (!entry->counts_toward_limits || entry->replayed || *replay_count >= settings->pending_per_name)
        return;
    --*get_name_counter(pending, entry->keys.name, false);
    ++*replay_count;
    entry->replayed = true;
}

bool pending_add(struct pending_handshakes *pending, const struct settings *settings, struct pending_keys keys,
                 const uint8_t *response, size_t size) {
    struct pending_entry *entry = NULL;
    pthread_mutex_lock(&pending->lock);
    bool replayed = is_replay(pending, keys.ephemeral);
    uint16_t *name_count = get_name_counter(pending, keys.name, replayed);
    if (settings == NULL)
        entry = insert_entry(pending, keys, size, ALLOC_ESSENTIAL);
    else if (has_capacity(pending, settings, keys.source) && *name_count < settings->pending_per_name &&
             (!replayed || has_replay_capacity(pending, settings, keys.source)) &&
             fair_share_charge(&pending->by_source, source_to_quota_owner(keys.source), 1) &&
             (entry = insert_entry(pending, keys, size, ALLOC_BACKLOG)) == NULL)
        fair_share_refund(&pending->by_source, source_to_quota_owner(keys.source), 1);
    if (entry != NULL) {
        *entry = (struct pending_entry){.keys = keys,
                                        .response_size = (uint32_t)size,
                                        .counts_toward_limits = settings != NULL,
                                        .replayed = replayed};
        memcpy(entry->response, response, size);
        *name_count += entry->counts_toward_limits;
    } else {
        replay_cache_insert(&pending->unconfirmed_hellos, keys.ephemeral);
    }
    pthread_mutex_unlock(&pending->lock);
    return entry != NULL;
}

void pending_remove(struct pending_handshakes *pending, uint32_t session_index, bool confirmed) {
    uint64_t hash = prng_mix(session_index);
    pthread_mutex_lock(&pending->lock);
    INDEX_FOR_EACH (found, &pending->by_session, hash) {
        uint32_t index = index_get_value(found);
        const struct pending_entry *entry = table_get_slot(&pending->entries, index);
        if (entry->keys.session_index != session_index)
            continue;
        fair_share_refund(&pending->by_source, source_to_quota_owner(entry->keys.source), entry->counts_toward_limits);
        *get_name_counter(pending, entry->keys.name, entry->replayed) -= entry->counts_toward_limits;
        if (entry->counts_toward_limits)
            replay_cache_insert(confirmed ? &pending->confirmed_hellos : &pending->unconfirmed_hellos,
                                entry->keys.ephemeral);
        index_remove(&pending->by_ephemeral, entry->keys.ephemeral, index);
        index_remove(&pending->by_session, hash, index);
        table_free_slot(&pending->entries, index);
        break;
    }
    pthread_mutex_unlock(&pending->lock);
}

size_t pending_find_response(struct pending_handshakes *pending, const struct settings *settings, uint64_t ephemeral,
                             uint64_t path, uint8_t response[FRAME_MAX_UNSEALED_BYTES]) {
    size_t size = 0;
    pthread_mutex_lock(&pending->lock);
    INDEX_FOR_EACH (found, &pending->by_ephemeral, ephemeral) {
        struct pending_entry *entry = table_get_slot(&pending->entries, index_get_value(found));
        if (entry->keys.ephemeral == ephemeral) {
            entry->has_multiple_paths |= entry->keys.path != path;
            mark_replayed(pending, settings, entry);
            size = entry->response_size;
            memcpy(response, entry->response, size);
        }
    }
    pthread_mutex_unlock(&pending->lock);
    return size;
}

bool pending_has_multiple_paths(struct pending_handshakes *pending, uint32_t session_index) {
    uint64_t hash = prng_mix(session_index);
    bool has_multiple_paths = false;
    pthread_mutex_lock(&pending->lock);
    INDEX_FOR_EACH (found, &pending->by_session, hash) {
        const struct pending_entry *entry = table_get_slot(&pending->entries, index_get_value(found));
        has_multiple_paths |= entry->keys.session_index == session_index && entry->has_multiple_paths;
    }
    pthread_mutex_unlock(&pending->lock);
    return has_multiple_paths;
}

uint32_t pending_count(struct pending_handshakes *pending) {
    pthread_mutex_lock(&pending->lock);
    uint32_t count = pending->entries.allocated_count;
    pthread_mutex_unlock(&pending->lock);
    return count;
}

#include "server/events/events.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/clock.h"
#include "server/base/log.h"
#include "server/credentials/last_seen.h"
#include "server/events/audit.h"
#include "server/events/last_refusals.h"

enum {
    LAST_SEEN_FLUSH_INTERVAL_MS = 1000,
    /* Any unauthenticated peer can cause a refusal, and must not be able to fill the disk with them. */
    TOKEN_PERIOD_NS = 10000000,
    TOKEN_BURST = 10000,
    LAST_SEEN_CACHE_SLOTS = 2048,
};

enum { DENIAL_SLOTS = 4096, DENIAL_WINDOW_S = 10, FLUSH_POLL_US = 5000, FLUSH_MAX_POLLS = 100 };
enum { MAX_DENIALS_PER_WINDOW = 7 };

/* The last recorded denial among the names that share a slot. */
struct denial_slot {
    uint64_t window : 24, name_tag : 24, request : 5, reason : 8;
    uint64_t count : 3; /* of that name's recorded denials in the window */
};
static_assert(sizeof(struct denial_slot) == sizeof(uint64_t));

static struct {
    struct event_buffer *recent;
    struct spool *audit, *last_seen; /* NULL if disabled */
    struct spool *last_refusals;     /* NULL if disabled */
    const char *directory;
    _Atomic uint64_t unauthenticated_charged_until_ns, unverified_names_charged_until_ns, denials_charged_until_ns;
    _Atomic struct denial_slot last_denials[DENIAL_SLOTS];   /* indexed by a hash of the name */
    _Atomic uint64_t last_seen_cache[LAST_SEEN_CACHE_SLOTS]; /* checksums of recent entries, to skip duplicates from a
                                                                resuming client */
} state;

/* ---- The last-seen writer thread ---- */

struct last_seen_writer {
    const char *directory;
    struct dbfile db;
    bool is_open;
};

static uint64_t write_last_seen_batch(void *opaque, struct spool_batch *batch) {
    struct last_seen_writer *writer = opaque;
    struct error error;
    uint64_t count = 0;
    size_t length;
    bool written = (writer->is_open || last_seen_db_open(&writer->db, writer->directory, DBFILE_WRITE, &error)) &&
                   dbfile_execute_sql(&writer->db, "BEGIN", &error);
    for (const void *record; (record = spool_batch_next(batch, &length)) != NULL; count++) {
        struct last_seen_row entry;
        memcpy(&entry, record, length);
        written = written && last_seen_db_put(&writer->db, &entry, &error);
    }
    writer->is_open = written && dbfile_execute_sql(&writer->db, "COMMIT", &error);
    if (writer->is_open)
        return 0;
    dbfile_close(&writer->db);
    log_rate_limited("last seen", "cannot record when clients were last seen: %s; events.last_seen = off disables this",
                     error.text);
    return count;
}

static void free_last_seen_writer(void *opaque) {
    struct last_seen_writer *writer = opaque;
    dbfile_close(&writer->db);
    free(writer);
}

static struct spool *start_last_seen_writer(const char *directory) {
    struct last_seen_writer *writer = calloc(1, sizeof *writer);
    if (writer == NULL)
        return NULL;
    writer->directory = directory;
    struct spool *spool = spool_start((struct spool_writer){write_last_seen_batch, free_last_seen_writer, writer,
                                                            LAST_SEEN_FLUSH_INTERVAL_MS, SPOOL_DEFAULT_CAPACITY});
    if (spool == NULL)
        free(writer);
    return spool;
}

/* ---- Public functions ---- */

bool events_start(const char *directory, const struct settings *settings, struct error *error) {
    if (!audit_check_path(directory, settings->events_file, error))
        return false;
    state.directory = directory;
    return ((state.recent = event_buffer_new((uint32_t)settings->events_recent)) != NULL &&
            (settings->events_file[0] == '\0' ||
             (state.audit = audit_start(directory, settings->events_file)) != NULL) &&
            (!settings->events_last_seen || (state.last_refusals = last_refusals_start(directory)) != NULL) &&
            (!settings->events_last_seen || (state.last_seen = start_last_seen_writer(directory)) != NULL)) ||
           error_set(error, "cannot start recording events: out of memory or threads; raise the limits on those");
}

void events_stop(void) {
    spool_stop(state.audit);
    spool_stop(state.last_seen);
    spool_stop(state.last_refusals);
    event_buffer_free(state.recent);
    state.recent = NULL;
    state.audit = state.last_seen = state.last_refusals = NULL;
}

/* Consumes a token from a bucket of 100 per second with a burst of 10,000, whose state is `*charged_until_ns`. Returns
 * false if it is empty. */
static bool consume_token(_Atomic uint64_t *charged_until_ns) {
    uint64_t now_ns = clock_read_ns(CLOCK_MONOTONIC_COARSE), charged_ns = *charged_until_ns;
    do
        if (charged_ns >= now_ns + (uint64_t)TOKEN_BURST * TOKEN_PERIOD_NS)
            return false;
    while (!atomic_compare_exchange_weak(charged_until_ns, &charged_ns, MAX(charged_ns, now_ns) + TOKEN_PERIOD_NS));
    return true;
}

void events_add(struct event *event) {
    if (state.recent == NULL)
        return;
    event->time_us = clock_wall_us();
    event_buffer_add(state.recent, event);
    if (state.last_refusals != NULL && event_is_refusal(event) && event->name[0] != '\0' &&
        (event->is_authenticated || consume_token(&state.unverified_names_charged_until_ns)))
        spool_add_record(state.last_refusals, event, sizeof *event);
    if (state.audit == NULL)
        return;
    if (event->is_authenticated || consume_token(&state.unauthenticated_charged_until_ns))
        spool_add_record(state.audit, event, sizeof *event);
    else
        spool_count_drop(state.audit);
}

/* A slot's first denial in each window is always admitted. Further ones of the same name are limited by the slot's
 * count, so that one client cannot exhaust the shared tokens. Only another name with the same slot needs a token. */
bool events_should_record_denial(uint64_t name, enum event_request request, unsigned reason) {
    _Atomic struct denial_slot *slot = &state.last_denials[name % DENIAL_SLOTS];
    uint64_t window = 1 + clock_read_ns(CLOCK_MONOTONIC_COARSE) / 1000000000 / DENIAL_WINDOW_S;
    struct denial_slot denial = {window & 0xffffff, name >> 32 & 0xffffff, request & 0x1fU, reason & 0xffU, 1};
    struct denial_slot previous = atomic_load_explicit(slot, memory_order_relaxed);
    if (previous.window == denial.window && previous.name_tag == denial.name_tag) {
        if (previous.count == MAX_DENIALS_PER_WINDOW ||
            (previous.request == denial.request && previous.reason == denial.reason))
            return false;
        denial.count = (previous.count + 1U) & 7U;
    } else if (previous.window == denial.window && !consume_token(&state.denials_charged_until_ns)) {
        return false;
    }
    atomic_store_explicit(slot, denial, memory_order_relaxed);
    return true;
}

bool events_find_last_refusals(const char *name, json_t *events, struct error *error) {
    if (state.last_refusals == NULL)
        return true;
    uint64_t added = spool_get_counts(state.last_refusals).added;
    for (unsigned i = 0; i < FLUSH_MAX_POLLS && spool_get_counts(state.last_refusals).processed < added; i++) {
        spool_request_flush(state.last_refusals);
        usleep(FLUSH_POLL_US);
    }
    return last_refusals_find(state.directory, name, events, error);
}

bool events_have_file(void) {
    return state.audit != NULL;
}

void events_record_last_seen(uint64_t name, uint64_t ago_ms, const struct session_key_ids *keys) {
    if (state.last_seen == NULL)
        return;
    uint64_t now_ms = clock_wall_us() / 1000;
    struct last_seen_row entry = {.name = name,
                                  .seen_s = (now_ms - MIN(ago_ms, now_ms)) / 1000,
                                  .keys = keys != NULL ? *keys : (struct session_key_ids){0}};
    uint64_t checksum =
        name + entry.seen_s + entry.keys.issued_us + entry.keys.authority_key_id + entry.keys.relay_key_id;
    if (atomic_exchange_explicit(&state.last_seen_cache[name % LAST_SEEN_CACHE_SLOTS], checksum,
                                 memory_order_relaxed) != checksum)
        spool_add_record(state.last_seen, &entry, offsetof(struct last_seen_row, packed.bytes));
}

bool events_list_recent(uint64_t after_sequence, struct buffered_event_list *list) {
    return event_buffer_list(state.recent, after_sequence, list);
}

struct events_counts events_get_counts(void) {
    struct events_counts counts = {.dropped_from_memory = event_buffer_get_evicted_count(state.recent)};
    if (state.audit != NULL)
        counts.dropped_from_file = spool_get_counts(state.audit).dropped;
    if (state.last_seen != NULL)
        counts.last_seen = spool_get_counts(state.last_seen);
    return counts;
}

void events_flush_last_seen(void) {
    if (state.last_seen != NULL)
        spool_request_flush(state.last_seen);
}

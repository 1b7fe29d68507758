/* The process-wide recorder of client events and last-seen times. Recording never waits for disk I/O, and does nothing
 * before events_start. */
#ifndef THRONG_SERVER_EVENTS_EVENTS_H
#define THRONG_SERVER_EVENTS_EVENTS_H

#include "proto/identity/credential.h"
#include "server/base/spool.h"
#include "server/config/settings.h"
#include "server/events/event_buffer.h"

/* Starts recording. No other thread may use this module during the call. Borrows `directory` until events_stop, which
 * must be called even on failure. */
bool events_start(const char *directory, const struct settings *settings, struct error *error);

/* Flushes and stops the writer threads. No other thread may use this module during the call. */
void events_stop(void);

/* Sets the time of `event` and records it. Any thread. */
void events_add(struct event *event);

/* Rate-limits EVENT_DENIED and EVENT_OVERFLOW, which a client can cause with every record. Returns whether to add one
 * for the client with this name_hash: the same event again within 10 s is suppressed, as is any after the seventh.
 * Any thread; takes no lock. */
bool events_should_record_denial(uint64_t name, enum event_request request, unsigned reason);

/* Appends the last refusals of `name` that are on disk to the JSON array `events`, oldest first. It first waits up to
 * 500 ms for pending writes, so it is not for a worker. */
bool events_find_last_refusals(const char *name, json_t *events, struct error *error);

/* Returns whether events.file is set. */
bool events_have_file(void);

struct session_key_ids;

/* Records that the name_hash `name` sent a valid record `ago_ms` ago. Pass `keys` if the client will still have them
 * after a restart; otherwise NULL. Any thread. */
void events_record_last_seen(uint64_t name, uint64_t ago_ms, const struct session_key_ids *keys);

/* Copies the in-memory events after `after_sequence` to `list`. Returns false if allocation fails. */
bool events_list_recent(uint64_t after_sequence, struct buffered_event_list *list);

struct events_counts {
    uint64_t dropped_from_memory, dropped_from_file;
    struct spool_counts last_seen;
};

struct events_counts events_get_counts(void);

/* Asks the writer thread to write the queued last-seen entries now. Does not wait. */
void events_flush_last_seen(void);

#endif

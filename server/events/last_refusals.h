/* refusals.db: each name's latest refusal of each kind, which outlasts the events in memory. Only the relay uses it.
 *
 * Verified names have at most three rows each. Anyone can claim a name, so only the latest unverified rows stay. */
#ifndef THRONG_SERVER_EVENTS_LAST_REFUSALS_H
#define THRONG_SERVER_EVENTS_LAST_REFUSALS_H

#include "common/error.h"
#include "server/base/spool.h"
#include "server/events/event.h"

/* Starts a spool whose records are each a struct event with a name. Borrows `directory` until spool_stop. Returns NULL
 * if allocation or thread creation fails. */
struct spool *last_refusals_start(const char *directory);

/* Appends the stored events of `name`, in any group, to the JSON array `events`, oldest first. */
bool last_refusals_find(const char *directory, const char *name, json_t *events, struct error *error);

#endif

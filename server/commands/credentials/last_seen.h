/* Finds the time of each name's last record, from seen.db and from the sessions that are open on any node. */
#ifndef THRONG_SERVER_COMMANDS_CREDENTIALS_LAST_SEEN_H
#define THRONG_SERVER_COMMANDS_CREDENTIALS_LAST_SEEN_H

#include "server/credentials/last_seen.h"

struct last_seen_entry {
    uint64_t name_hash;
    uint64_t seen_s; /* since 1970 */
    bool date_only;  /* as in struct last_seen_row */
};

struct last_seen_table {
    struct last_seen_entry *entries; /* sorted by name_hash, and the latest of each name first */
    size_t count, capacity;
    bool out_of_memory;
};

/* Fills `table` for the relay in `directory`. If `name` is not NULL, other names may be missing. Returns false with
 * `error` if a source could not be read; `table` then has the other sources' entries. Call last_seen_free in either
 * case. */
bool last_seen_load(struct last_seen_table *table, const char *directory, const char *name, struct error *error);

/* Returns the latest entry for `name_hash`, which `table` owns, or NULL if that name has sent no record. */
const struct last_seen_entry *last_seen_find(const struct last_seen_table *table, uint64_t name_hash);

/* Frees the entries of `table`. */
void last_seen_free(struct last_seen_table *table);

#endif

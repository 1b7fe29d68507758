#include "server/commands/credentials/last_seen.h"

#include <stdlib.h>

#include "common/array.h"
#include "common/clock.h"
#include "server/admin/control.h"
#include "server/commands/nodes.h"

struct last_seen_query {
    struct last_seen_table *table;
    char sessions_request[2 * NAME_BYTES];
};

static void add_entry(struct last_seen_table *table, struct last_seen_entry entry) {
    if (!ARRAY_RESERVE(table->entries, table->capacity, table->count + 1)) {
        table->out_of_memory = true;
        return;
    }
    if (entry.seen_s != 0)
        table->entries[table->count++] = entry;
}

static bool add_local_row(void *table, const struct last_seen_row *row, struct error *) {
    add_entry(table, (struct last_seen_entry){row->name, row->seen_s, row->date_only});
    return true;
}

/* Adds one object of the response to "sessions". */
static void add_session(void *table, json_t *object) {
    const char *name, *group;
    json_int_t idle_ms;
    if (json_unpack(object, "{s:s, s:s, s:I}", "name", &name, "group", &group, "idle_ms", &idle_ms) == 0)
        add_entry(table, (struct last_seen_entry){.name_hash = name_hash(group, name),
                                                  .seen_s = (clock_wall_us() / 1000 - (uint64_t)idle_ms) / 1000});
}

/* Adds one object of the response to "last-seen". */
static void add_remote_row(void *table, json_t *object) {
    json_int_t hash, seen_s;
    int date_only;
    if (json_unpack(object, "{s:I, s:I, s:b}", "hash", &hash, "seen_s", &seen_s, "date_only", &date_only) == 0)
        add_entry(table, (struct last_seen_entry){(uint64_t)hash, (uint64_t)seen_s, date_only != 0});
}

/* Sessions come first, so that one which ends meanwhile is then found in its node's seen.db. */
static bool query_node(void *opaque, const struct target_node *node, struct error *error) {
    struct last_seen_query *query = opaque;
    return node_send_request(node, query->sessions_request, add_session, query->table, error) &&
           (node->peer_id == 0 || node_send_request(node, "last-seen", add_remote_row, query->table, error));
}

static int compare_entries(const void *left, const void *right) {
    const struct last_seen_entry *a = left, *b = right;
    if (a->name_hash != b->name_hash)
        return a->name_hash < b->name_hash ? -1 : 1;
    return (a->seen_s < b->seen_s) - (a->seen_s > b->seen_s);
}

bool last_seen_load(struct last_seen_table *table, const char *directory, const char *name, struct error *error) {
    *table = (struct last_seen_table){};
    struct last_seen_query query = {.table = table};
    snprintf(query.sessions_request, sizeof query.sessions_request, "sessions%s%s", name != nullptr ? " " : "",
             name != nullptr ? name : "");
    bool complete = !directory_is_served(directory) ||
                    nodes_for_each(directory, true, query_node, &query, error) == NODES_ALL_RESPONDED;
    control_wait_for_last_seen(directory);
    struct dbfile db;
    complete &= last_seen_db_open(&db, directory, DBFILE_READ, error) &&
                last_seen_db_for_each(&db, add_local_row, table, error);
    dbfile_close(&db);
    if (table->count > 0)
        qsort(table->entries, table->count, sizeof *table->entries, compare_entries);
    return table->out_of_memory ? error_set(error, "out of memory after %zu last-seen times", table->count) : complete;
}

const struct last_seen_entry *last_seen_find(const struct last_seen_table *table, uint64_t name_hash) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (table->entries[middle].name_hash < name_hash)
            low = middle + 1;
        else
            high = middle;
    }
    return low < table->count && table->entries[low].name_hash == name_hash ? &table->entries[low] : nullptr;
}

void last_seen_free(struct last_seen_table *table) {
    free(table->entries);
}

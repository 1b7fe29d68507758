#include "server/events/last_refusals.h"

#include <stdlib.h>
#include <string.h>

#include "server/base/log.h"
#include "server/credentials/dbfile.h"

enum { PUT_ROW, TRIM_UNVERIFIED, FIND_BY_NAME };
enum { WRITE_INTERVAL_MS = 1000, MAX_UNVERIFIED_ROWS = 100000, EVENT_JSON_MAX_BYTES = 512 };

/* `serial` numbers the unverified rows in order of insertion, and is NULL for verified ones. */
static const struct dbfile_spec file_spec = {
    .file_name = DIRECTORY_REFUSALS,
    .write_pragmas = "PRAGMA cache_size = -64; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                     "PRAGMA journal_size_limit = 16777216",
    .schema = "CREATE TABLE refusals (name TEXT, group_name TEXT, kind INTEGER, verified INTEGER, time_us INTEGER,"
              " event TEXT, serial INTEGER, PRIMARY KEY (name, group_name, kind, verified)) WITHOUT ROWID;"
              "CREATE INDEX by_serial ON refusals (serial) WHERE serial IS NOT NULL",
    .statements =
        {
            [PUT_ROW] = "REPLACE INTO refusals VALUES (?1, ?2, ?3, ?4, ?5, ?6, CASE WHEN NOT ?4 THEN"
                        " 1 + ifnull((SELECT max(serial) FROM refusals WHERE serial IS NOT NULL), 0) END)",
            [TRIM_UNVERIFIED] = "DELETE FROM refusals"
                                " WHERE serial <= (SELECT max(serial) FROM refusals WHERE serial IS NOT NULL) - ?1",
            [FIND_BY_NAME] = "SELECT event FROM (SELECT * FROM refusals WHERE name = ?1"
                             " ORDER BY verified DESC, time_us DESC LIMIT 256) ORDER BY time_us",
        },
    .corrupt_hint = "stop the relay and remove the file, which only holds each name's last refusal",
};

struct refusal_writer {
    const char *directory;
    struct dbfile db;
    bool is_open;
};

static bool put_event(struct dbfile *db, const struct event *event, struct error *error) {
    char text[EVENT_JSON_MAX_BYTES];
    json_t *object = event_to_json(event);
    size_t length = json_dumpb(object, text, sizeof text, JSON_COMPACT);
    json_decref(object);
    if (length == 0 || length > sizeof text)
        return error_set(error, "out of memory");
    sqlite3_stmt *statement = db->statements[PUT_ROW];
    sqlite3_bind_text(statement, 1, event->name, -1, SQLITE_STATIC);
    sqlite3_bind_text(statement, 2, event->group, -1, SQLITE_STATIC);
    dbfile_bind_u64(statement, 3, event->kind);
    dbfile_bind_u64(statement, 4, event->is_authenticated);
    dbfile_bind_u64(statement, 5, event->time_us);
    sqlite3_bind_text(statement, 6, text, (int)length, SQLITE_STATIC);
    return dbfile_execute_statement(db, statement, error);
}

static bool trim_unverified(struct dbfile *db, struct error *error) {
    dbfile_bind_u64(db->statements[TRIM_UNVERIFIED], 1, MAX_UNVERIFIED_ROWS);
    return dbfile_execute_statement(db, db->statements[TRIM_UNVERIFIED], error);
}

/* Writes `batch` in one transaction, and returns how many events were lost. The first event creates the file. */
static uint64_t write_batch(void *context, struct spool_batch *batch) {
    struct refusal_writer *writer = context;
    if (batch->next == batch->end)
        return 0;
    struct error error;
    uint64_t event_count = 0;
    size_t length;
    bool written = (writer->is_open || dbfile_open(&writer->db, &file_spec, writer->directory, DBFILE_WRITE, &error)) &&
                   dbfile_execute_sql(&writer->db, "BEGIN", &error);
    for (const void *record; (record = spool_batch_next(batch, &length)) != nullptr; event_count++) {
        struct event event;
        memcpy(&event, record, sizeof event);
        written = written && put_event(&writer->db, &event, &error);
    }
    writer->is_open =
        written && trim_unverified(&writer->db, &error) && dbfile_execute_sql(&writer->db, "COMMIT", &error);
    if (writer->is_open)
        return 0;
    dbfile_close(&writer->db);
    log_rate_limited("last refusals", "cannot record clients' last refusals: %s; events.last_seen = off disables this",
                     error.text);
    return event_count;
}

static void free_writer(void *context) {
    struct refusal_writer *writer = context;
    dbfile_close(&writer->db);
    free(writer);
}

struct spool *last_refusals_start(const char *directory) {
    struct refusal_writer *writer = calloc(1, sizeof *writer);
    if (writer == nullptr)
        return nullptr;
    writer->directory = directory;
    struct spool *spool =
        spool_start((struct spool_writer){write_batch, free_writer, writer, WRITE_INTERVAL_MS, SPOOL_DEFAULT_CAPACITY});
    if (spool == nullptr)
        free(writer);
    return spool;
}

bool last_refusals_find(const char *directory, const char *name, json_t *events, struct error *error) {
    struct dbfile db;
    bool succeeded = dbfile_open(&db, &file_spec, directory, DBFILE_READ_NOWAIT, error), has_row = succeeded;
    sqlite3_stmt *statement = db.statements[FIND_BY_NAME];
    if (succeeded)
        sqlite3_bind_text(statement, 1, name, -1, SQLITE_STATIC);
    while (has_row && (succeeded = dbfile_step(&db, statement, &has_row, error)) && has_row)
        json_array_append_new(events, json_loads((const char *)sqlite3_column_text(statement, 0), 0, nullptr));
    dbfile_close(&db);
    return succeeded;
}

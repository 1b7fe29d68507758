#include "server/credentials/credential_export.h"

#include <sys/stat.h>

#include "common/prng.h"
#include "server/credentials/credential_batch.h"
#include "server/credentials/credential_db.h"
#include "server/credentials/last_seen.h"

/* NOLINTBEGIN(bugprone-suspicious-missing-comma) */
#define LOG_TRIGGER(event, row, removed)                                                                               \
    "CREATE TRIGGER IF NOT EXISTS log_" event " AFTER " event " ON clients BEGIN"                                      \
    " INSERT INTO change_log VALUES (NULL, random(), " row ".hash, " removed ");"                                      \
    " DELETE FROM change_log WHERE sequence <= (SELECT max(sequence) FROM change_log) - 65536; END;"

/* Each query returns a row id, a credential, its credential_source, and for the change log the row's version. */
#define SELECT_CHANGES                                                                                                 \
    "SELECT sequence, ifnull(credential, removed), iif(credential IS NULL, 2, 1), version"                             \
    " FROM change_log LEFT JOIN clients USING (hash) WHERE sequence >= ?1"
static_assert(CREDENTIAL_SEEN == 0 && CREDENTIAL_REGISTERED == 1 && CREDENTIAL_UNREGISTERED == 2);

static const char *const queries[] = {
    [EXPORT_SCAN_CLIENTS] = "SELECT hash, credential, 1 FROM clients WHERE hash >= ?1 ORDER BY hash",
    [EXPORT_SCAN_SEEN] = "SELECT rowid, credential, 0 FROM sightings WHERE rowid >= ?1 ORDER BY rowid",
    [EXPORT_SCAN_REMOVED] = SELECT_CHANGES " AND removed IS NOT NULL ORDER BY sequence",
    [EXPORT_FOLLOW_LOG] = SELECT_CHANGES " ORDER BY sequence",
};
/* NOLINTEND(bugprone-suspicious-missing-comma) */

enum { MAX_ROWS_PER_PAGE = 4096 };

bool credential_export_create_log(struct dbfile *db, struct error *error) {
    return dbfile_execute_sql(db,
                              "CREATE TABLE IF NOT EXISTS change_log (sequence INTEGER PRIMARY KEY,"
                              " version INTEGER NOT NULL, hash INTEGER NOT NULL, removed BLOB);" //
                              LOG_TRIGGER("insert", "new", "NULL")                               //
                              LOG_TRIGGER("update", "new", "NULL")                               //
                              LOG_TRIGGER("delete", "old", "old.credential"),
                              error);
}

uint64_t credential_export_hash_file_status(const char *directory) {
    struct stat status = {0};
    stat(directory_get_state_path(directory, DIRECTORY_CREDENTIAL_DB).text, &status);
    uint64_t changed_ns = (uint64_t)status.st_ctim.tv_sec * 1000000000 + (uint64_t)status.st_ctim.tv_nsec;
    return prng_mix(prng_mix(prng_mix(status.st_ino + 1) + (uint64_t)status.st_size) + changed_ns);
}

void credential_export_rewind(struct credential_export_cursor *cursor) {
    cursor->phase = EXPORT_SCAN_CLIENTS;
    cursor->next_key = INT64_MIN;
}

/* Runs `sql` with `parameter`, and copies the first two columns of its first row, if any, to `columns`. */
static bool query_row(struct dbfile *db, const char *sql, int64_t parameter, int64_t columns[2], struct error *error) {
    sqlite3_stmt *statement;
    bool has_row = false;
    if (!dbfile_prepare(db, sql, &statement, error))
        return false;
    sqlite3_bind_int64(statement, 1, parameter);
    bool succeeded = dbfile_step(db, statement, &has_row, error);
    for (int i = 0; has_row && i < 2; i++)
        columns[i] = sqlite3_column_int64(statement, i);
    sqlite3_finalize(statement);
    return succeeded;
}

/* Moves a new `cursor` to the end of the change log. Also rewinds it if its position is not in the log, which has then
 * been truncated or belongs to another database. */
static bool reposition_cursor(struct dbfile *db, bool has_log, uint64_t status_hash,
                              struct credential_export_cursor *cursor, struct error *error) {
    int64_t last[2] = {0, (int64_t)status_hash}, current[2] = {-1, 0};
    if (has_log &&
        !(query_row(db, "SELECT sequence, version FROM change_log WHERE sequence > ?1 ORDER BY 1 DESC LIMIT 1", 0, last,
                    error) &&
          query_row(db, "SELECT sequence, version FROM change_log WHERE sequence = ?1", cursor->sequence, current,
                    error)))
        return false;
    const int64_t *row = last[0] == 0 ? last : current;
    if (cursor->phase != EXPORT_START && row[0] == cursor->sequence && (uint64_t)row[1] == cursor->version)
        return true;
    if (cursor->phase == EXPORT_START)
        cursor->phase = EXPORT_FOLLOW_LOG;
    else
        credential_export_rewind(cursor);
    cursor->sequence = last[0];
    cursor->version = (uint64_t)last[1];
    return true;
}

/* Appends the rows of the cursor's phase to `page`, and sets page->has_more if some are left. */
static bool read_rows(struct dbfile *db, struct credential_export_cursor *cursor, struct credential_export_page *page,
                      struct error *error) {
    sqlite3_stmt *row;
    bool follows_log = cursor->phase == EXPORT_FOLLOW_LOG, succeeded;
    if (!dbfile_prepare(db, queries[cursor->phase], &row, error))
        return false;
    sqlite3_bind_int64(row, 1, follows_log ? cursor->sequence + 1 : cursor->next_key);
    for (size_t row_count = 0; (succeeded = dbfile_step(db, row, &page->has_more, error)) && page->has_more;) {
        cursor->next_key = sqlite3_column_int64(row, 0);
        if (page->length + CREDENTIAL_ENTRY_MAX_BYTES > page->capacity || ++row_count > MAX_ROWS_PER_PAGE)
            break;
        const void *credential = sqlite3_column_blob(row, 1);
        size_t length = (size_t)sqlite3_column_bytes(row, 1);
        if (credential != NULL && length <= CREDENTIAL_MAX_BYTES)
            page->length += credential_batch_write_entry(
                page->entries + page->length, (enum credential_source)sqlite3_column_int(row, 2), credential, length);
        if (follows_log) {
            cursor->sequence = cursor->next_key;
            cursor->version = dbfile_get_column_u64(row, 3);
        }
    }
    sqlite3_finalize(row);
    return succeeded;
}

/* An unreadable seen.db is skipped: its clients are added when they next connect. */
static void read_seen_rows(const char *directory, struct credential_export_cursor *cursor,
                           struct credential_export_page *page) {
    struct dbfile db;
    struct error ignored;
    if (!last_seen_db_open(&db, directory, DBFILE_READ_NOWAIT, &ignored) || !read_rows(&db, cursor, page, &ignored))
        page->has_more = false;
    dbfile_close(&db);
}

bool credential_export_read(const char *directory, struct credential_export_cursor *cursor,
                            struct credential_export_page *page, struct error *error) {
    struct dbfile db;
    int64_t table_count[2] = {0};
    uint64_t status_hash = credential_export_hash_file_status(directory);
    page->length = 0;
    page->has_more = false;
    bool succeeded =
        credential_db_open(&db, directory, DBFILE_READ_NOWAIT, error) && dbfile_execute_sql(&db, "BEGIN", error) &&
        query_row(&db, "SELECT count(*), ?1 FROM sqlite_schema WHERE name = 'change_log'", 0, table_count, error) &&
        reposition_cursor(&db, table_count[0] > 0, status_hash, cursor, error);
    cursor->is_empty |= cursor->phase == EXPORT_SCAN_CLIENTS && cursor->next_key == INT64_MIN;
    while (succeeded) {
        if (cursor->phase == EXPORT_SCAN_SEEN)
            read_seen_rows(directory, cursor, page);
        else if (cursor->phase == EXPORT_SCAN_CLIENTS || table_count[0] > 0)
            succeeded = read_rows(&db, cursor, page, error);
        if (page->has_more || cursor->phase == EXPORT_FOLLOW_LOG)
            break;
        cursor->phase++;
        cursor->next_key = INT64_MIN;
    }
    cursor->is_empty &= page->length == 0 && !page->has_more;
    page->is_locked = !succeeded && db.is_busy;
    dbfile_close(&db);
    return succeeded;
}

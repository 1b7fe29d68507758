/* Exports the credential database to the credential directory. Triggers log each change in a bounded table, so that an
 * up-to-date reader reads only the changes. Any other reader scans the whole database. */
#ifndef THRONG_SERVER_CREDENTIALS_CREDENTIAL_EXPORT_H
#define THRONG_SERVER_CREDENTIALS_CREDENTIAL_EXPORT_H

#include "server/credentials/dbfile.h"

/* Adds the change log to the credential database `db` unless it has one. The caller has begun a write transaction. */
bool credential_export_create_log(struct dbfile *db, struct error *error);

/* The position of a reader. Zeroed, it moves to the end of the change log on the first read, without any output. */
struct credential_export_cursor {
    enum { EXPORT_START, EXPORT_SCAN_CLIENTS, EXPORT_SCAN_SEEN, EXPORT_SCAN_REMOVED, EXPORT_FOLLOW_LOG } phase;
    bool is_empty;    /* a whole scan found nothing in one read, and nothing has been read since */
    int64_t next_key; /* the lowest row id that the scan has yet to read */
    int64_t sequence; /* of the last row of the change log that is covered; 0 if the log has none */
    uint64_t version; /* that row's random id; without one, a hash of the file's status */
};

/* Makes `cursor` start a scan of the whole database, and of the credentials that release 0.2 left in seen.db. */
void credential_export_rewind(struct credential_export_cursor *cursor);

/* One read's output: entries in the format of credential_batch.h. */
struct credential_export_page {
    uint8_t *entries; /* the caller's buffer */
    size_t capacity, length;
    bool has_more;
    bool is_locked; /* the read failed only because a command is writing the database */
};

/* Fills `page` with the entries after `cursor` in the database in `directory`, and advances `cursor`. Rewinds `cursor`
 * if the change log no longer has that position. Never waits for a lock. After a failure, discard `cursor`. */
bool credential_export_read(const char *directory, struct credential_export_cursor *cursor,
                            struct credential_export_page *page, struct error *error);

/* Returns a hash of the inode, size and change time of the database in `directory`; a constant if there is no file. */
uint64_t credential_export_hash_file_status(const char *directory);

#endif

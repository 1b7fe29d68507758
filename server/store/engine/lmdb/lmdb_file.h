/* Creates and opens the LMDB file, and translates its errors. A new file's header table has these rows:
 *
 *   "format" -> the format version, in 4 bytes
 *   "key"    -> an empty value, sealed, which verifies the store key */
#ifndef THRONG_SERVER_STORE_ENGINE_LMDB_LMDB_FILE_H
#define THRONG_SERVER_STORE_ENGINE_LMDB_LMDB_FILE_H

#include <lmdb.h>

#include "server/base/directory.h"
#include "server/store/engine/engine.h"

/* Version 2 may have a write-ahead log, which the header table's row "log" locates. Version 1 opens unchanged. */
enum { LMDB_FILE_FORMAT_VERSION = 2 };

#define HEADER_FORMAT "format"
#define HEADER_LOG_POSITION "log"

struct lmdb_file {
    struct path path;
    struct seal seal;
    MDB_env *env;
    MDB_dbi tables[TABLE_END]; /* 0 for a table that does not exist */
    MDB_txn *txn;              /* the open transaction, or NULL */
    MDB_cursor *cursors[TABLE_END];
    uint32_t created_tables; /* bitmask of the tables that the open transaction created or opened */
    bool has_faulted;
};

/* Opens, or creates, the store file in options->directory. *file starts zeroed; call lmdb_file_close whatever the
 * result. An unusable file is never modified. LMDB identifies processes by PID, which two containers can share: if this
 * PID is in use, the call fails until the other process exits. */
enum store_status lmdb_file_open(struct lmdb_file *file, const struct store_options *options, struct error *error);

/* Opens a store file read-only. `path` is NULL for the store in `directory`, or names a copy that no other process has
 * open. *file starts zeroed; call lmdb_file_close whatever the result. If another container's process has the same PID
 * in LMDB's lock table, this forks and returns in the child; the parent exits with the child's status. */
enum store_status lmdb_file_open_to_read(struct lmdb_file *file, const char *directory, const char *path,
                                         struct error *error);

/* Syncs and closes `file`, and wipes its key. After a fault, it leaks LMDB's state instead of closing it. */
void lmdb_file_close(struct lmdb_file *file);

/* Initializes the empty file `path` as a store for up to `max_size` bytes of data, and opens it for writing, without
 * locks or syncs. *file starts zeroed except for its seal. Returns an LMDB result code; call lmdb_file_close in any
 * case. */
int lmdb_file_create_copy(struct lmdb_file *file, const char *path, uint64_t max_size);

/* Runs `callback` under the fault guard, and returns its LMDB result code. Every use of LMDB goes through this. After a
 * memory fault, this and all later calls return MDB_CORRUPTED. Aborts any transaction that is left open. */
int lmdb_file_run_guarded(struct lmdb_file *file, int (*callback)(struct lmdb_file *file, void *context),
                          void *context);

/* Begins file->txn with the LMDB `flags`. Call it only inside lmdb_file_run_guarded. */
int lmdb_file_begin_txn(struct lmdb_file *file, unsigned flags);

/* Sets *cursor to the open transaction's cursor on `table`. A missing table yields MDB_NOTFOUND, unless `create` is
 * set. */
int lmdb_file_get_cursor(struct lmdb_file *file, enum table_id table, bool create, MDB_cursor **cursor);

/* Closes the cursors and commits file->txn. Returns an LMDB result code. */
int lmdb_file_commit_txn(struct lmdb_file *file);

/* Returns the client status for the LMDB error `result`, and writes the operator's message to `error`. */
enum store_status lmdb_file_format_error(const struct lmdb_file *file, int result, struct error *error);

static inline struct byte_span mdb_val_to_span(MDB_val value) {
    return (struct byte_span){value.mv_data, value.mv_size};
}

#endif

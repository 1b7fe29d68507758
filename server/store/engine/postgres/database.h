/* A PostgreSQL connection on which every wait has a timeout. One thread at a time may use it. */
#ifndef THRONG_SERVER_STORE_ENGINE_POSTGRES_DATABASE_H
#define THRONG_SERVER_STORE_ENGINE_POSTGRES_DATABASE_H

#include <libpq-fe.h>
#include <stdatomic.h>

#include "common/bytes.h"
#include "server/store/store.h"

enum { DATABASE_TIMEOUT_MS = 10000, STATEMENT_MAX_PARAMETERS = 4 };

struct database {
    PGconn *connection;
    const atomic_bool *should_stop; /* optional; aborts a wait when it becomes true */
    bool is_lost;                   /* permanent; the last statements sent may or may not have committed */
    bool is_disk_full;              /* the last call failed on a full disk, with nothing committed */
    bool is_fenced;                 /* the last call failed at a fence of epoch.h, with nothing committed */
    bool requires_fsync;            /* store.sync is on */
    bool requires_standby;          /* store.url has several hosts, and store.allow_async_failover is off */
    struct error warning;           /* the server's last WARNING during the current call; empty if there was none */
    struct error last_error;        /* why the last call failed */
};

/* Validates options->url and options->password_file without connecting. */
bool database_check_options(const struct store_options *options, struct error *error);

/* Tries each host of options->url until one accepts writes. DNS resolution may block for a long time. On failure,
 * returns NULL and sets `error`, which never contains the password. A pooler in transaction mode is an error. */
struct database *database_connect(const struct store_options *options, struct error *error);

/* Closes and frees `database`, which may be NULL. */
void database_close(struct database *database);

/* With both `name` and `sql`, the statement is only prepared; later, `name` alone executes it. Parameters and results
 * use the binary format. */
struct statement {
    const char *name, *sql;
    struct byte_span parameters[STATEMENT_MAX_PARAMETERS]; /* ends at the first whose data is NULL */
    PGresult *result;
};

/* Pipelines `count` statements and waits for them. They form one transaction, unless they contain transaction control.
 * If it returns true and `keep_results` is set, the caller must PQclear each result. If it returns false, last_error
 * gives the reason. */
bool database_execute(struct database *database, struct statement *statements, size_t count, bool keep_results);

/* Executes `sql`, which has no parameters. Returns the result, which the caller must PQclear, or NULL on failure. */
PGresult *database_query(struct database *database, const char *sql);

/* Returns false if the connection is lost or the server has closed it. Does not block. */
bool database_is_connected(struct database *database);

static inline struct byte_span database_get_bytes(const PGresult *result, int row, int column) {
    return (struct byte_span){(const uint8_t *)PQgetvalue(result, row, column),
                              (size_t)PQgetlength(result, row, column)};
}

/* Returns the bigint in `column` of the first row, or 0 if the value has another size. */
static inline uint64_t database_get_bigint(const PGresult *result, int column) {
    struct byte_span bytes = database_get_bytes(result, 0, column);
    return bytes.length == sizeof(uint64_t) ? load_be64(bytes.data) : 0;
}

/* Returns the boolean in `column` of the first row, or false if the value has another size. */
static inline bool database_get_boolean(const PGresult *result, int column) {
    struct byte_span bytes = database_get_bytes(result, 0, column);
    return bytes.length == 1 && bytes.data[0] != 0;
}

#endif

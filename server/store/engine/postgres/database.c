#include "server/store/engine/postgres/database.h"

#include <errno.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>

#include "common/clock.h"
#include "server/base/log.h"
#include "server/base/password.h"
#include "server/store/engine/postgres/conninfo.h"

enum { POLL_MS = 100, POOLER_PROBE_ROUNDS = 4 };

/* Overrides the server's defaults, which must not cancel the relay's statements, weaken a commit or change a plan. Each
 * statement must use the index: a plan made while the table was empty would scan all of it. The join skips settings
 * that the server lacks. */
static const char session_sql[] =
    "SELECT set_config(name, value, false) FROM (VALUES"
    " ('statement_timeout', '0'), ('lock_timeout', '0'), ('client_min_messages', 'warning'),"
    " ('idle_session_timeout', '0'), ('idle_in_transaction_session_timeout', '0'), ('transaction_timeout', '0'),"
    " ('default_transaction_isolation', 'read committed'), ('plan_cache_mode', 'force_generic_plan'), ('jit', 'off'),"
    " ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_hashjoin', 'off'), ('enable_mergejoin', 'off'),"
    " ('synchronous_commit', CASE WHEN NOT $1::boolean THEN 'off'"
    "   WHEN current_setting('synchronous_commit') = 'remote_apply' THEN 'remote_apply' ELSE 'on' END)"
    ") AS requested (name, value) JOIN pg_settings USING (name)";

/* Copies the multi-line libpq message `text` to `error`, with whitespace collapsed. */
static void format_single_line(struct error *error, const char *text) {
    char line[ERROR_TEXT_MAX];
    size_t length = 0;
    for (text += strspn(text, " \t\n"); *text != '\0' && length < sizeof line - 1; text++)
        if (strchr(" \t\n", *text) == NULL)
            line[length++] = *text;
        else if (strchr(" \t\n", text[1]) == NULL)
            line[length++] = ' ';
    error_format(error, "%.*s", (int)length, line);
}

static void on_notice(void *context, const PGresult *notice) {
    const char *severity = PQresultErrorField(notice, PG_DIAG_SEVERITY_NONLOCALIZED);
    if (severity != nullptr && strcmp(severity, "WARNING") == 0)
        format_single_line(&((struct database *)context)->warning, PQresultErrorMessage(notice));
}

bool database_check_options(const struct store_options *options, struct error *error) {
    PQconninfoOption *parsed = PQconninfoParse(options->url, NULL); /* libpq's message could quote a password */
    if (parsed == NULL)
        return error_set(error, "store.url is not an address that libpq knows; write it as "
                                "postgresql://USER@HOST:PORT/DATABASE");
    if (conninfo_get_value(parsed, "password")[0] != '\0')
        log_message(LOG_LEVEL_WARNING, "store.url holds a password; move it to a file named by store.password_file");
    PQconninfoFree(parsed);
    struct password password;
    if (options->password_file[0] == '\0')
        return true;
    if (!password_read(options->directory, options->password_file, &password, error))
        return false;
    sodium_memzero(&password, sizeof password);
    return true;
}

static PGconn *connect_with_defaults(const struct store_options *options, const struct conninfo *conninfo,
                                     const char *password) {
    /* In libpq, the URL in dbname overrides the keywords before it, and empty values are ignored. */
    const char *const keywords[] = {"connect_timeout",
                                    "tcp_user_timeout",
                                    "target_session_attrs",
                                    "fallback_application_name",
                                    "dbname",
                                    "password",
                                    "sslmode",
                                    "sslrootcert",
                                    NULL};
    const char *const values[] = {
        "2", "5000", "read-write", "throngd", options->url, password, conninfo->sslmode, conninfo->sslrootcert, NULL};
    return PQconnectdbParams(keywords, values, true);
}

/* Returns a connection that has run no statement, or nullptr with an error. */
static struct database *open_connection(const struct store_options *options, struct error *error) {
    struct conninfo conninfo;
    conninfo_resolve(options->url, &conninfo);
    struct password password = {""};
    if (options->password_file[0] != '\0' &&
        !password_read(options->directory, options->password_file, &password, error))
        return NULL;
    struct database *database = calloc(1, sizeof *database);
    PGconn *connection = database != NULL ? connect_with_defaults(options, &conninfo, password.text) : NULL;
    sodium_memzero(&password, sizeof password);
    if (connection == NULL || PQstatus(connection) != CONNECTION_OK || PQsetnonblocking(connection, true) != 0 ||
        !PQenterPipelineMode(connection)) {
        struct error cause;
        format_single_line(&cause, connection != NULL ? PQerrorMessage(connection) : "out of memory");
        error_format(error, "cannot connect to PostgreSQL; check store.url and store.password_file%s: %s",
                     conninfo.sslmode != nullptr
                         ? " (a remote host defaults to sslmode=verify-full; name a private CA with sslrootcert=FILE)"
                         : "",
                     cause.text);
        PQfinish(connection);
        free(database);
        return NULL;
    }
    database->connection = connection;
    PQsetNoticeReceiver(connection, on_notice, database);
    database->requires_fsync = options->sync;
    database->requires_standby = conninfo.has_multiple_hosts && !options->allow_async_failover;
    return database;
}

/* Returns the id of the server process that runs the next statement, or 0 if the query fails. */
static uint64_t query_backend_pid(struct database *database) {
    PGresult *result = database_query(database, "SELECT pg_backend_pid()::bigint");
    uint64_t pid = result != nullptr ? database_get_bigint(result, 0) : 0;
    PQclear(result);
    return pid;
}

/* Returns true if a pooler in transaction mode is detected. A pooler sends a synthetic process id at login. In
 * transaction mode it also either moves a client between server processes, or gives one process to two clients. */
static bool detect_transaction_pooler(struct database *database, const struct store_options *options) {
    uint64_t pid = query_backend_pid(database);
    if (pid == 0 || pid == (uint64_t)PQbackendPID(database->connection))
        return false;
    struct database *second = open_connection(options, &(struct error){});
    bool is_shared = false;
    for (int round = 0; round < POOLER_PROBE_ROUNDS && !is_shared; round++) {
        is_shared = second != nullptr && query_backend_pid(second) == pid;
        for (int i = 0; i < 2 && !is_shared; i++) {
            uint64_t next_pid = query_backend_pid(database);
            is_shared = next_pid != 0 && next_pid != pid;
        }
    }
    database_close(second);
    return is_shared;
}

struct database *database_connect(const struct store_options *options, struct error *error) {
    struct database *database = open_connection(options, error);
    if (database == nullptr)
        return nullptr;
    struct statement configure_session = {.sql = session_sql, .parameters = {{&(uint8_t){options->sync}, 1}}};
    if (detect_transaction_pooler(database, options))
        error_format(&database->last_error,
                     "store.url names a connection pooler in transaction or statement mode, which "
                     "breaks the store's lock; connect directly, or set pool_mode = session");
    else if (database_execute(database, &configure_session, 1, false))
        return database;
    *error = database->last_error;
    database_close(database);
    return NULL;
}

void database_close(struct database *database) {
    if (database != NULL)
        PQfinish(database->connection);
    free(database);
}

/* Sets is_lost, and records `reason` if it is the first. Always returns false. */
static bool mark_connection_lost(struct database *database, const char *reason) {
    if (!database->is_lost) {
        format_single_line(&database->last_error, reason);
        error_prefix(&database->last_error, "lost the connection to PostgreSQL");
    }
    database->is_lost = true;
    return false;
}

static bool send_statement(PGconn *connection, const struct statement *statement) {
    static const int binary[STATEMENT_MAX_PARAMETERS] = {1, 1, 1, 1};
    const char *values[STATEMENT_MAX_PARAMETERS] = {};
    int lengths[STATEMENT_MAX_PARAMETERS] = {}, count = 0;
    for (; count < STATEMENT_MAX_PARAMETERS && statement->parameters[count].data != NULL; count++) {
        values[count] = (const char *)statement->parameters[count].data;
        lengths[count] = (int)statement->parameters[count].length;
    }
    if (statement->name == NULL)
        return PQsendQueryParams(connection, statement->sql, count, NULL, values, lengths, binary, 1);
    if (statement->sql != NULL)
        return PQsendPrepare(connection, statement->name, statement->sql, 0, NULL);
    return PQsendQueryPrepared(connection, statement->name, count, values, lengths, binary, 1);
}

/* Sends and reads until PQgetResult would not block. Fails after DATABASE_TIMEOUT_MS without socket activity. */
static bool await_result(struct database *database) {
    PGconn *connection = database->connection;
    uint64_t idle_ms = 0;
    for (int unsent; (unsent = PQflush(connection)) != 0 || PQisBusy(connection);) {
        struct pollfd socket = {PQsocket(connection), (short)(POLLIN | (unsent > 0 ? POLLOUT : 0)), 0};
        if (unsent < 0 || socket.fd < 0)
            return mark_connection_lost(database, PQerrorMessage(connection));
        int ready = poll(&socket, 1, POLL_MS);
        idle_ms = ready > 0 ? 0 : idle_ms + POLL_MS;
        if (idle_ms >= DATABASE_TIMEOUT_MS || (database->should_stop != NULL && *database->should_stop))
            return mark_connection_lost(database,
                                        "no response; check the server, its disk and its synchronous standby");
        if (!PQconsumeInput(connection)) /* even without POLLIN: TLS may buffer bytes that poll cannot see */
            return mark_connection_lost(database, PQerrorMessage(connection));
    }
    return true;
}

static void record_statement_error(struct database *database, const PGresult *result) {
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *severity = PQresultErrorField(result, PG_DIAG_SEVERITY_NONLOCALIZED);
    if (state == NULL || severity == NULL || strcmp(severity, "ERROR") != 0) {
        mark_connection_lost(database, PQresultErrorMessage(result));
        return;
    }
    database->is_disk_full = strcmp(state, "53100") == 0;
    database->is_fenced = strcmp(state, "22012") == 0; /* division_by_zero */
    if (database->is_fenced) {
        error_format(&database->last_error,
                     "this node no longer leads the store: another node has begun a later epoch, "
                     "the database was restored, or synchronous_standby_names was cleared");
        return;
    }
    format_single_line(&database->last_error, PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
    error_prefix(&database->last_error, "PostgreSQL refused a statement");
}

/* Reads the results of `count` pipelined statements. Each is followed by a NULL. The commit happens at the sync, and
 * can fail there; older versions of libpq then return no result for the sync, only NULL indefinitely. */
static bool read_results(struct database *database, struct statement *statements, size_t count) {
    bool has_error = false, was_null = false;
    size_t result_count = 0;
    while (!database->is_lost && await_result(database)) {
        PGresult *result = PQgetResult(database->connection);
        ExecStatusType status = PQresultStatus(result);
        bool is_null = result == NULL;
        if (is_null) {
            if (was_null || PQstatus(database->connection) != CONNECTION_OK)
                mark_connection_lost(database, PQerrorMessage(database->connection));
        } else if ((status == PGRES_COMMAND_OK || status == PGRES_TUPLES_OK) && result_count < count) {
            statements[result_count++].result = result;
        } else if (status == PGRES_PIPELINE_SYNC) {
            PQclear(result);
            return !has_error;
        } else {
            if (!has_error)
                record_statement_error(database, result);
            has_error = true;
            PQclear(result);
        }
        was_null = is_null;
    }
    return false;
}

/* A commit whose wait for the synchronous standby is cancelled reports success, with a WARNING that has no SQLSTATE of
 * its own. So any WARNING from a server with such a standby makes the outcome unknown, and closes the connection. */
static bool check_warning(struct database *database) {
    if (database->warning.text[0] == '\0')
        return true;
    struct error reason = database->warning;
    struct statement query = {.sql = "SELECT current_setting('synchronous_standby_names') = ''"};
    bool has_no_standby = send_statement(database->connection, &query) && PQpipelineSync(database->connection) &&
                          read_results(database, &query, 1) && database_get_boolean(query.result, 0);
    PQclear(query.result);
    error_prefix(&reason, "a commit may not have reached the synchronous standby");
    return has_no_standby || mark_connection_lost(database, reason.text);
}

bool database_execute(struct database *database, struct statement *statements, size_t count, bool keep_results) {
    bool succeeded = !database->is_lost;
    database->is_disk_full = database->is_fenced = false;
    database->warning.text[0] = '\0';
    for (size_t i = 0; i < count; i++) {
        statements[i].result = NULL;
        succeeded = succeeded && send_statement(database->connection, &statements[i]);
    }
    if (!succeeded || !PQpipelineSync(database->connection))
        return mark_connection_lost(database, PQerrorMessage(database->connection));
    succeeded = read_results(database, statements, count) && check_warning(database);
    for (size_t i = 0; i < count && !(succeeded && keep_results); i++) {
        PQclear(statements[i].result);
        statements[i].result = NULL;
    }
    return succeeded;
}

PGresult *database_query(struct database *database, const char *sql) {
    struct statement statement = {.sql = sql};
    return database_execute(database, &statement, 1, true) ? statement.result : NULL;
}

/* Polls for POLLRDHUP: between statements the server sends little except a final error message, which libpq reads
 * separately from the EOF. */
bool database_is_connected(struct database *database) {
    struct pollfd socket = {PQsocket(database->connection), POLLRDHUP, 0};
    return !database->is_lost && (poll(&socket, 1, 0) <= 0 || mark_connection_lost(database, "the server closed it"));
}

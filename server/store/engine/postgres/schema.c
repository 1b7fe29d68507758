#include "server/store/engine/postgres/schema.h"

#include <sodium.h>

enum { SCHEMA_FORMAT_VERSION = 1 };

/* Advisory locks have two numbers. The first is "thro" in ASCII; the second keeps stores in different schemas apart. */
#define LOCK_CLASS "1953002095"
#define ELIGIBILITY_LOCK_CLASS "1953002096" /* held in shared mode by eligible nodes */
#define LOCK_OBJECT "'throng_store'::regclass::oid"

static const struct byte_span key_check_associated_data = {(const uint8_t *)"key", 3};

static bool create_tables(struct database *database, struct seal *seal) {
    uint8_t format[sizeof(uint64_t)], id[sizeof(uint64_t)], key_check[SEAL_OVERHEAD];
    store_be64(format, SCHEMA_FORMAT_VERSION);
    randombytes_buf(id, sizeof id);
    id[sizeof id - 1] |= 1;
    seal_value(seal, key_check_associated_data, (struct byte_span){key_check, 0}, key_check);
    /* The fillfactor leaves free space for heap-only (HOT) updates, which skip the index. Sealed bytes do not
     * compress. */
    struct statement statements[] = {
        {.sql = "SELECT pg_advisory_xact_lock(" LOCK_CLASS ", 0)"},
        {.sql =
             "CREATE TABLE IF NOT EXISTS throng_store"
             " (format bigint PRIMARY KEY, id bigint NOT NULL, key_proof bytea NOT NULL, takeovers bigint NOT NULL)"},
        {.sql = "CREATE TABLE IF NOT EXISTS throng_pages (bound bytea PRIMARY KEY, content bytea NOT NULL)"
                " WITH (fillfactor = 75, autovacuum_vacuum_scale_factor = 0.05)"},
        {.sql = "ALTER TABLE throng_pages ALTER bound SET STORAGE PLAIN, ALTER content SET STORAGE EXTERNAL"},
        {.sql = "INSERT INTO throng_store SELECT $1::bigint, $2::bigint, $3::bytea, 0"
                " WHERE NOT EXISTS (SELECT FROM throng_store)",
         .parameters = {{format, sizeof format}, {id, sizeof id}, {key_check, sizeof key_check}}},
    };
    return database_execute(database, statements, COUNT_OF(statements), false);
}

/* Separate from create_tables, because a store of release 0.2 lacks only this table. */
static bool create_epochs_table(struct database *database) {
    struct statement statements[] = {
        {.sql = "SELECT pg_advisory_xact_lock(" LOCK_CLASS ", 0)"},
        {.sql = "CREATE TABLE IF NOT EXISTS throng_epochs"
                " (epoch bigint PRIMARY KEY, commit_count bigint NOT NULL, last_number bigint NOT NULL)"
                " WITH (fillfactor = 50)"},
    };
    return database_execute(database, statements, COUNT_OF(statements), false);
}

static enum store_status report_database_error(const struct database *database, struct error *error) {
    *error = database->last_error;
    return database->is_lost ? STORE_NO_NODE : STORE_UNAVAILABLE;
}

static enum store_status check_format(struct database *database, struct error *error) {
    PGresult *result = database_query(database, "SELECT format FROM throng_store");
    if (result == NULL)
        return report_database_error(database, error);
    bool has_one_row = PQntuples(result) == 1,
         is_supported = has_one_row && database_get_bigint(result, 0) == SCHEMA_FORMAT_VERSION;
    PQclear(result);
    if (is_supported)
        return STORE_OK;
    error_format(error, has_one_row
                            ? "the store in PostgreSQL has a format that this version cannot read; upgrade throngd"
                            : "the table throng_store must have one row; restore the database from a backup");
    return STORE_UNAVAILABLE;
}

static enum store_status check_key(struct database *database, const struct seal *seal, uint64_t *id,
                                   struct error *error) {
    PGresult *result = database_query(database, "SELECT id, key_proof FROM throng_store");
    if (result == NULL)
        return report_database_error(database, error);
    struct byte_span key_check = database_get_bytes(result, 0, 1);
    bool is_correct_key =
        key_check.length == SEAL_OVERHEAD && seal_open(seal, key_check_associated_data, key_check, (uint8_t[1]){0});
    *id = database_get_bigint(result, 0) | 1;
    PQclear(result);
    if (!is_correct_key)
        error_format(error, "the store in PostgreSQL was sealed under another key; copy " STORE_KEY_NAME
                            " from a node that has the right one");
    return is_correct_key ? STORE_OK : STORE_WRONG_KEY;
}

enum store_status schema_open(struct database *database, struct seal *seal, enum schema_mode mode, uint64_t *id,
                              struct error *error) {
    PGresult *result = database_query(
        database, "SELECT to_regclass('throng_store') IS NOT NULL, to_regclass('throng_epochs') IS NOT NULL");
    if (result == NULL)
        return report_database_error(database, error);
    bool exists = database_get_boolean(result, 0), has_epochs = database_get_boolean(result, 1);
    PQclear(result);
    if (!exists && mode != SCHEMA_CREATE) {
        error_format(error, "PostgreSQL has no store yet; check store.url, and that a relay has run with it");
        return STORE_MISSING;
    }
    if (!exists && !create_tables(database, seal)) {
        enum store_status status = report_database_error(database, error);
        error_prefix(error, "cannot make the store's tables, for which the relay's user should own the database");
        return status;
    }
    enum store_status status = check_format(database, error);
    if (status == STORE_OK)
        status = check_key(database, seal, id, error);
    if (status != STORE_OK || mode == SCHEMA_READ || has_epochs || create_epochs_table(database))
        return status;
    status = report_database_error(database, error);
    error_prefix(error, "cannot create the table throng_epochs, for which the relay's user should own the database");
    return status;
}

/* Terminating an idle lock holder's session also stops its writes, so there are never two writers. */
static const char terminate_idle_leader_sql[] =
    "SELECT wait_event = 'SyncRep', CASE WHEN wait_event_type = 'Client' THEN pg_terminate_backend(pid) END"
    " FROM pg_locks JOIN pg_stat_activity USING (pid)"
    " WHERE locktype = 'advisory' AND granted AND classid = " LOCK_CLASS " AND objid = " LOCK_OBJECT
    "  AND objsubid = 2 AND datname = current_database() AND pid <> pg_backend_pid()"
    "  AND state_change < clock_timestamp() - $1::bigint * interval '1 ms'";

enum lock_result schema_try_lock(struct database *database) {
    uint8_t idle_timeout[sizeof(uint64_t)];
    store_be64(idle_timeout, SCHEMA_IDLE_TIMEOUT_MS);
    struct statement statements[] = {
        {.sql = "SELECT pg_try_advisory_lock(" LOCK_CLASS ", " LOCK_OBJECT "::integer)"},
        {.sql = terminate_idle_leader_sql, .parameters = {{idle_timeout, sizeof idle_timeout}}},
    };
    if (!database_execute(database, statements, COUNT_OF(statements), true))
        return LOCK_FAILED;
    bool is_acquired = database_get_boolean(statements[0].result, 0);
    bool is_holder_blocked = PQntuples(statements[1].result) > 0 && database_get_boolean(statements[1].result, 0);
    PQclear(statements[0].result);
    PQclear(statements[1].result);
    if (!is_acquired)
        return is_holder_blocked ? LOCK_HOLDER_BLOCKED : LOCK_HELD;
    return LOCK_ACQUIRED;
}

bool schema_set_eligible(struct database *database, bool is_eligible) {
    struct statement statement = {
        .sql = is_eligible ? "SELECT pg_advisory_lock_shared(" ELIGIBILITY_LOCK_CLASS ", " LOCK_OBJECT "::integer)"
                           : "SELECT pg_advisory_unlock_shared(" ELIGIBILITY_LOCK_CLASS ", " LOCK_OBJECT "::integer)"};
    return database_execute(database, &statement, 1, false);
}

static const char eligible_peers_sql[] =
    "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)"
    " WHERE locktype = 'advisory' AND granted AND classid = " ELIGIBILITY_LOCK_CLASS " AND objid = " LOCK_OBJECT
    "  AND objsubid = 2 AND datname = current_database() AND pid <> pg_backend_pid()"
    "  AND state_change >= clock_timestamp() - $1::bigint * interval '1 ms'";

bool schema_find_eligible_peer(struct database *database, bool *found) {
    uint8_t idle_timeout[sizeof(uint64_t)];
    store_be64(idle_timeout, SCHEMA_IDLE_TIMEOUT_MS);
    struct statement statement = {.sql = eligible_peers_sql, .parameters = {{idle_timeout, sizeof idle_timeout}}};
    if (!database_execute(database, &statement, 1, true))
        return false;
    *found = PQntuples(statement.result) > 0;
    PQclear(statement.result);
    return true;
}

/* Only a privileged user sees a standby's sync_state; any user sees that the standby exists. */
static const char durability_sql[] =
    "SELECT current_setting('fsync')::boolean,"
    " EXISTS (SELECT FROM pg_stat_replication"
    "   WHERE current_setting('synchronous_standby_names') = '' OR sync_state IN ('async', 'potential')),"
    " coalesce(pg_total_relation_size(to_regclass('throng_pages')), 0),"
    " current_setting('synchronous_standby_names') <> ''";

bool schema_check_durability(struct database *database, struct durability *durability) {
    PGresult *result = database_query(database, durability_sql);
    if (result == NULL)
        return false;
    *durability = (struct durability){.table_bytes = database_get_bigint(result, 2)};
    bool has_fsync = database_get_boolean(result, 0), has_synchronous_standby = database_get_boolean(result, 3);
    if (database_get_boolean(result, 1))
        durability->warning = "PostgreSQL has an asynchronous standby, and a failover to it can lose acknowledged "
                              "messages; list it in synchronous_standby_names";
    PQclear(result);
    if (database->requires_fsync && !has_fsync)
        return error_set(&database->last_error, "PostgreSQL runs with fsync = off, so a power failure can corrupt the "
                                                "store; turn fsync on, or accept that with store.sync = off");
    if (database->requires_standby && !has_synchronous_standby)
        return error_set(&database->last_error,
                         "store.url lists several hosts, but the primary has no synchronous standby, so a failover "
                         "would lose stored messages; set synchronous_standby_names, or accept that with "
                         "store.allow_async_failover = on");
    return true;
}

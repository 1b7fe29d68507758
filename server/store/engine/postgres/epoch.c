#include "server/store/engine/postgres/epoch.h"

#define RETAINED_EPOCHS "1000"

/* Statements are pipelined, so a fence must abort the transaction on the server. It does so by a division by zero. */
bool epoch_prepare_statements(struct database *database) {
    struct statement statements[] = {
        {.name = "read_fence",
         .sql = "SELECT 1 / count(*) FROM throng_epochs"
                " WHERE epoch = $1 AND commit_count = $2 AND epoch = (SELECT takeovers FROM throng_store)"},
        {.name = "commit_fence",
         .sql = "WITH updated AS (UPDATE throng_epochs SET commit_count = commit_count + 1, last_number = $3"
                "  WHERE epoch = $1 AND commit_count = $2 AND epoch = (SELECT takeovers FROM throng_store FOR SHARE)"
                "   AND NOT ($4 AND current_setting('synchronous_standby_names') = '') RETURNING 1)"
                " SELECT 1 / count(*) FROM updated"},
    };
    return database_execute(database, statements, COUNT_OF(statements), false);
}

struct statement epoch_make_read_fence(struct commit_position position, struct fence_parameters *parameters) {
    store_be64(parameters->epoch, position.epoch);
    store_be64(parameters->commit_count, position.commit_count);
    return (struct statement){.name = "read_fence",
                              .parameters = {{parameters->epoch, sizeof parameters->epoch},
                                             {parameters->commit_count, sizeof parameters->commit_count}}};
}

struct statement epoch_make_commit_fence(struct commit_position position, bool requires_standby,
                                         struct fence_parameters *parameters) {
    struct statement statement = epoch_make_read_fence(position, parameters);
    store_be64(parameters->last_number, position.last_number);
    parameters->requires_standby = requires_standby;
    statement.name = "commit_fence";
    statement.parameters[2] = (struct byte_span){parameters->last_number, sizeof parameters->last_number};
    statement.parameters[3] = (struct byte_span){&parameters->requires_standby, 1};
    return statement;
}

static struct commit_position read_position(const PGresult *result) {
    return (struct commit_position){database_get_bigint(result, 0), database_get_bigint(result, 1),
                                    database_get_bigint(result, 2)};
}

/* The latest position, then the commit count at the end of epoch $1, which is NULL if that epoch has been pruned. */
static const char position_sql[] =
    "SELECT epoch, commit_count, last_number, coalesce("
    "  (SELECT commit_count FROM throng_epochs WHERE epoch <= least($1, takeovers) ORDER BY epoch DESC LIMIT 1),"
    "  (SELECT 0 FROM throng_epochs HAVING count(*) < " RETAINED_EPOCHS "))"
    " FROM throng_store LEFT JOIN LATERAL"
    "  (SELECT * FROM throng_epochs WHERE epoch <= takeovers ORDER BY epoch DESC LIMIT 1) AS latest ON true";

bool epoch_check_watermark(struct database *database, struct watermark *watermark) {
    uint8_t epoch[sizeof(uint64_t)];
    store_be64(epoch, watermark->position.epoch);
    struct statement statement = {.sql = position_sql, .parameters = {{epoch, sizeof epoch}}};
    if (!database_execute(database, &statement, 1, true))
        return false;
    uint64_t commit_count = database_get_bigint(statement.result, 3);
    if (!PQgetisnull(statement.result, 0, 3) && commit_count < watermark->position.commit_count)
        watermark_report_rollback(watermark, watermark->position.commit_count - commit_count);
    watermark_update(watermark, read_position(statement.result));
    PQclear(statement.result);
    return true;
}

/* An epoch is at least the time in microseconds, so a database that was rolled back does not issue one again. */
bool epoch_begin(struct database *database, struct commit_position *position) {
    struct statement statements[] = {
        {.sql = "UPDATE throng_store"
                " SET takeovers = greatest(takeovers + 1, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint)"},
        {.sql = "INSERT INTO throng_epochs SELECT (SELECT takeovers FROM throng_store),"
                " coalesce(max(commit_count), 0), coalesce(max(last_number), 0) FROM throng_epochs RETURNING *"},
        {.sql = "DELETE FROM throng_epochs"
                " WHERE epoch <= (SELECT epoch FROM throng_epochs ORDER BY epoch DESC OFFSET " RETAINED_EPOCHS
                " LIMIT 1)"},
    };
    if (!database_execute(database, statements, COUNT_OF(statements), true))
        return false;
    *position = read_position(statements[1].result);
    for (size_t i = 0; i < COUNT_OF(statements); i++)
        PQclear(statements[i].result);
    return true;
}

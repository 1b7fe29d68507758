/* The relay's tables, and the advisory lock that determines which node may write to them.
 *
 *   throng_store   one row: the format, a random id, a check value for the store key, and the current epoch
 *   throng_epochs  see epoch.h
 *   throng_pages   bound -> content; see cache.h and page.h */
#ifndef THRONG_SERVER_STORE_ENGINE_POSTGRES_SCHEMA_H
#define THRONG_SERVER_STORE_ENGINE_POSTGRES_SCHEMA_H

#include "server/store/engine/postgres/database.h"
#include "server/store/engine/seal.h"

/* A lock holder that sends nothing for this long is considered hung or partitioned, and loses the lock. */
enum { SCHEMA_IDLE_TIMEOUT_MS = 3000 };

enum schema_mode {
    SCHEMA_READ,
    SCHEMA_WRITE,  /* also upgrades the tables of an earlier release */
    SCHEMA_CREATE, /* like SCHEMA_WRITE, and creates missing tables */
};

/* Checks the format and the key, and sets *id to the store's id, which is never 0. If the tables do not exist, creates
 * them if `mode` is SCHEMA_CREATE, and otherwise returns STORE_MISSING. */
enum store_status schema_open(struct database *database, struct seal *seal, enum schema_mode mode, uint64_t *id,
                              struct error *error);

enum lock_result {
    LOCK_ACQUIRED,       /* held until the connection ends */
    LOCK_HELD,           /* by another node */
    LOCK_HOLDER_BLOCKED, /* held by a node whose commit has long been waiting for the synchronous standby */
    LOCK_FAILED,
};

/* Tries the leader lock without waiting, and terminates the session of a holder that has been idle for
 * SCHEMA_IDLE_TIMEOUT_MS. */
enum lock_result schema_try_lock(struct database *database);

/* Advertises, through a shared advisory lock, whether this node can reach the others and is thus eligible to lead.
 * Returns false if the statement fails. */
bool schema_set_eligible(struct database *database, bool is_eligible);

/* Sets *found if another connection is eligible and has been active within SCHEMA_IDLE_TIMEOUT_MS. Returns false if the
 * query fails. */
bool schema_find_eligible_peer(struct database *database, bool *found);

struct durability {
    const char *warning; /* static text; NULL unless a standby is asynchronous */
    uint64_t table_bytes;
};

/* Fills *durability. Returns false, and sets database->last_error, if the query fails or the server is less durable
 * than the settings require. */
bool schema_check_durability(struct database *database, struct durability *durability);

#endif

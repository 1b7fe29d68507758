/* The last-seen database, seen.db: for each name, the time of its last record and the keys that it used. Only the relay
 * writes it, and no other state depends on it. */
#ifndef THRONG_SERVER_CREDENTIALS_LAST_SEEN_H
#define THRONG_SERVER_CREDENTIALS_LAST_SEEN_H

#include "proto/identity/credential.h"
#include "server/credentials/dbfile.h"

enum { SECONDS_PER_DAY = 86400 };

/* Identifies the keys with which a session was established. */
struct session_key_ids {
    uint64_t issued_us;                      /* of the credential, which identifies the client's key; 0 if unknown */
    uint64_t authority_key_id, relay_key_id; /* key_get_id of each */
};

struct last_seen_row {
    uint64_t name;   /* its name_hash */
    uint64_t seen_s; /* since 1970; 0 if only a handshake was seen, which may have been a replay */
    bool date_only;  /* the row is from release 0.2, and seen_s is the start of the UTC day of the last record */
    struct session_key_ids keys;
    struct signed_credential packed; /* only read: release 0.2 saved credentials here; otherwise of length 0 */
};

/* Opens seen.db. Call dbfile_close even on failure. */
bool last_seen_db_open(struct dbfile *db, const char *directory, enum dbfile_mode mode, struct error *error);

/* Inserts or updates `entry`. The stored time never decreases, and the stored keys stay if `entry` has none. */
bool last_seen_db_put(struct dbfile *db, const struct last_seen_row *entry, struct error *error);

/* Looks up the name_hash `name` and sets `*found`. */
bool last_seen_db_find(struct dbfile *db, uint64_t name, struct last_seen_row *entry, bool *found, struct error *error);

typedef bool last_seen_db_visit_fn(void *context, const struct last_seen_row *entry, struct error *error);

/* Calls `visit` for each row. Returns false if reading or `visit` fails. */
bool last_seen_db_for_each(struct dbfile *db, last_seen_db_visit_fn *visit, void *context, struct error *error);

/* Visits up to `row_count` rows after *cursor, which starts at 0, and advances it. Sets it to 0 if no row was left. */
bool last_seen_db_visit_page(struct dbfile *db, uint64_t *cursor, uint64_t row_count, last_seen_db_visit_fn *visit,
                             void *context, struct error *error);

#endif

/* Helpers for the commands that sign credentials or change the credential database. */
#ifndef THRONG_SERVER_COMMANDS_CREDENTIALS_ISSUING_H
#define THRONG_SERVER_COMMANDS_CREDENTIALS_ISSUING_H

#include "server/commands/client_list.h"
#include "server/credentials/credential_db.h"

#define DAY_MS UINT64_C(86400000)
#define DEFAULT_EXPIRES_MS (90 * DAY_MS)

#define OPTION_EXPIRES(variable, help)                                                                                 \
    {"expires", "TIME", help, .number = &(variable), .unit = UNIT_MILLIS, .min = 1000, .max = 36500 * DAY_MS}

/* Initialize `variable` to UINT64_MAX. */
#define OPTION_EXPIRING(variable)                                                                                      \
    {"expiring",                                                                                                       \
     "TIME",                                                                                                           \
     "only those that expire within this time, or have expired",                                                       \
     .number = &(variable),                                                                                            \
     .unit = UNIT_MILLIS,                                                                                              \
     .max = 36500 * DAY_MS}

/* Returns `now_us` plus `lifetime_ms` in seconds since 1970, rounded up and capped at UINT32_MAX. */
uint32_t issuing_get_expiry_s(uint64_t now_us, uint64_t lifetime_ms);

/* Reads the authority key at `path`, or the one in `directory` if `path` is NULL. Fails unless it is in `trusted`. The
 * caller wipes `*authority`. */
bool issuing_read_authority(const char *directory, const char *path, const struct authorities *trusted,
                            struct keypair *authority, struct error *error);

/* Reads the revocation list. Sets `*revocations` to NULL if `directory` has none, as when it is used only for
 * enrolling. */
bool issuing_read_revocations(const char *directory, struct revocations **revocations, struct error *error);
bool issuing_is_revoked(const struct revocations *revocations, const struct credential *credential);

/* Returns false for a directory that is used only for enrolling, whose revocation list no relay reads. */
bool issuing_is_relay_directory(const char *directory);

/* Returns the revocation of all credentials of `client` that were issued up to `until_us`. */
struct revocation issuing_make_revocation(const struct named_client *client, uint64_t until_us);

/* Counts the names that a message is about, and stores the first few. Zero-initialize it. */
struct name_summary {
    size_t count;
    char text[4 * NAME_BYTES];
};

void name_summary_add(struct name_summary *summary, const char *name);

/* Returns "ann", "ann, ben" or "ann, ben, cy and 12 more". Call it once: it appends to `summary->text`. */
const char *name_summary_format(struct name_summary *summary);

/* Returns whether `directory` has an authority key that belongs to root, and itself belongs to another user. */
bool issuing_has_protected_key(const char *directory);

/* Reads the file "authorities" for signing or rewriting it. With a protected key, fails unless only root can write the
 * file, since the directory's owner could otherwise add an authority of its own. */
bool issuing_read_trusted(const char *directory, struct authorities *trusted, struct error *error);

/* If no relay is running, merges the store's replica into the manifest, so that writing to a rolled-back list does not
 * hide the rollback. May fork, so call it before opening a database or dropping privileges. An unreadable store is
 * skipped; fails only if privileges cannot be restored. */
bool issuing_import_manifest_replica(const char *directory, struct error *error);

#endif

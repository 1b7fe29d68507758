/* The manifest: the latest known version of each state file, so that a missing or rolled-back file is detected.
 *
 * A version is a number that is computed from a file's content and increases with each change; 0 means no file. A
 * writer saves its file first and updates the manifest second, so a crash never leaves the manifest ahead of a file.
 * Each function takes the relay's directory as `directory`; the manifest is in its state directory. */
#ifndef THRONG_SERVER_BASE_MANIFEST_H
#define THRONG_SERVER_BASE_MANIFEST_H

#include <stdint.h>

#include "common/error.h"

/* The store keeps a replica of the entries before MANIFEST_REPLICATED_COUNT, in this order. */
enum manifest_id {
    MANIFEST_REVOKED,       /* revocations_get_version */
    MANIFEST_RENEWALS,      /* renewals_get_version */
    MANIFEST_CREDENTIAL_DB, /* credential_db_read_version */
    MANIFEST_STORE_FILE,    /* 1 once store.mdb exists */
    MANIFEST_POSTGRESQL,    /* 1 once the store has been opened in PostgreSQL */
    MANIFEST_SUPERSEDED,    /* the fingerprint of a store.mdb that PostgreSQL has replaced */
    MANIFEST_AUTHORITY,     /* 1 if authority.key was in the directory when register.db was last recorded */
    MANIFEST_ENTRY_COUNT,
    MANIFEST_REPLICATED_COUNT = MANIFEST_CREDENTIAL_DB,
};

struct manifest_entry {
    uint64_t reset_us; /* when `version` was last lowered on purpose, in microseconds since 1970; 0 for never */
    uint64_t version;
};

struct manifest {
    struct manifest_entry entries[MANIFEST_ENTRY_COUNT];
};

/* Returns the name of entry `id`, as the manifest and throngd accept-loss spell it. */
const char *manifest_get_name(enum manifest_id id);

/* Returns whether `entry` supersedes `other`: it has a later reset, or the same reset and a higher version. */
static inline bool manifest_entry_is_newer(struct manifest_entry entry, struct manifest_entry other) {
    return entry.reset_us != other.reset_us ? entry.reset_us > other.reset_us : entry.version > other.version;
}

/* Reads the manifest. A missing one has all entries 0. Returns false, with all entries 0, if it is unreadable. */
bool manifest_read(const char *directory, struct manifest *manifest, struct error *error);

/* Returns false, with an error that names the recovery commands, if `version` is below entry `id` of `manifest`. Read
 * `manifest` before computing `version`, so that a concurrent writer causes no false error. */
bool manifest_check_version(const char *directory, const struct manifest *manifest, enum manifest_id id,
                            uint64_t version, struct error *error);

/* Raises entry `id` to `version` if it is lower. A write error is ignored, since the next start records the file. */
void manifest_raise_version(const char *directory, enum manifest_id id, uint64_t version);

/* Sets entry `id` to `version`. A decrease is recorded as a reset. A write error is ignored. */
void manifest_set_version(const char *directory, enum manifest_id id, uint64_t version);

/* Replaces entry `id` by `entry`, from the store's replica, if that is newer. A write error is ignored. */
void manifest_merge_entry(const char *directory, enum manifest_id id, struct manifest_entry entry);

/* Sets entry `id` to `version`, superseding the store's replica too. Returns false if it cannot be saved. */
bool manifest_reset_version(const char *directory, enum manifest_id id, uint64_t version, struct error *error);

#endif

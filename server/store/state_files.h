/* Compares a relay's state files with the manifest and with the store's replica of it, and records their versions.
 * `directory` is always the relay's directory. Except for state_files_record, the store must not be open in this
 * process. */
#ifndef THRONG_SERVER_STORE_STATE_FILES_H
#define THRONG_SERVER_STORE_STATE_FILES_H

#include "server/base/manifest.h"
#include "server/config/snapshot.h"
#include "server/store/engine/engine.h"

/* Returns whether the store replicates this node's manifest. A database that several nodes share does not: a node may
 * be behind the others, and catches up when it joins them. */
static inline bool state_files_are_replicated(const struct settings *settings) {
    return settings_should_open_store(settings) &&
           !(settings_use_postgres(settings) && settings_have_backplane(settings));
}

/* Returns false, with an error that names the recovery commands, if a relay with `settings` would start on lost or
 * stale state. `config` avoids reading the lists again, and may be nullptr. `has_directory_lock` is whether the caller
 * holds directory_acquire_serve_lock; without it, opening store.mdb may fork, as lmdb_file_open_to_read describes. */
bool state_files_verify(const char *directory, const struct settings *settings, const struct config_snapshot *config,
                        bool has_directory_lock, struct error *error);

/* Records the versions of the files that a relay with `config` uses. Write errors are ignored. */
void state_files_record(const char *directory, const struct config_snapshot *config);

/* Merges the store's replica into the manifest, so that it outlives the store and later writers see it.
 * `has_directory_lock` is as for state_files_verify. Errors are ignored. */
void state_files_import_replica(const char *directory, const struct settings *settings, bool has_directory_lock);

/* Computes the version of the file of entry `id`, which is at most MANIFEST_STORE_FILE. Returns false if the file
 * exists and cannot be read. */
bool state_files_read_version(const char *directory, enum manifest_id id, uint64_t *version, struct error *error);

/* Makes the file of entry `id`, which is at most MANIFEST_POSTGRESQL, acceptable as it is now. Returns false if it
 * cannot be read, or the manifest cannot be written. */
bool state_files_accept_loss(const char *directory, enum manifest_id id, struct error *error);

/* Records that the store is in PostgreSQL, and that store.mdb is superseded. The caller holds
 * directory_acquire_serve_lock. Returns false if the manifest cannot be written. */
bool state_files_record_postgres_copy(const char *directory, struct error *error);

/* Sets *has_data to whether `engine` holds any value, message, subscription or retained value. Returns a result
 * code. */
int state_files_find_client_data(struct engine *engine, bool *has_data);

#endif

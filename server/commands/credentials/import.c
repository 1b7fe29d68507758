#include "server/commands/credentials/import.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <sodium.h>
#include <string.h>

#include "common/cli.h"
#include "common/textfile.h"
#include "proto/identity/profile.h"
#include "server/admin/control.h"
#include "server/commands/credentials/issuing.h"
#include "server/commands/store_access.h"
#include "server/config/trust.h"
#include "server/credentials/last_seen.h"
#include "server/store/credentials/credentials.h"

struct import_state {
    const char *directory;
    struct authorities trusted;
    struct dbfile credential_db, last_seen_db;
    size_t added_count, existing_count, untrusted_count;
};

/* Decodes `entry->packed` and verifies its signature. Entries are signed again on renewal, so only those from a trusted
 * authority may be imported. */
static bool verify_entry(const struct import_state *state, struct credential_db_entry *entry, struct refusal *refusal) {
    struct credential unverified;
    *refusal = refusal_from_reason(WIRE__REASON__BAD_CREDENTIAL);
    return credential_decode_unverified(&entry->packed, &unverified) &&
           credential_verify(entry->packed.bytes, entry->packed.length, &state->trusted, unverified.public_key,
                             &entry->credential, refusal);
}

static bool import_entry(struct import_state *state, struct credential_db_entry *entry, struct error *error) {
    bool is_added;
    entry->since_us = entry->credential.issued_us;
    entry->authority_key_id = key_get_id(entry->credential.authority);
    if (!credential_db_import(&state->credential_db, entry, &is_added, error))
        return false;
    ++*(is_added ? &state->added_count : &state->existing_count);
    return true;
}

static bool import_profile(struct import_state *state, const char *path, struct error *error) {
    struct textfile file;
    struct profile profile;
    if (!textfile_read(path, PROFILE_FILE_MAX, &file, error))
        return false;
    bool parsed = profile_parse(path, file.text, file.length, &profile, error);
    textfile_free(&file);
    sodium_memzero(&profile.key, sizeof profile.key);
    if (!parsed)
        return false;
    struct credential_db_entry entry = {.packed = profile.signed_credential,
                                        .relay_key_id = key_get_id(profile.relay_key)};
    struct refusal refusal;
    return verify_entry(state, &entry, &refusal) ? import_entry(state, &entry, error)
                                                 : error_set(error, "%s: %s", path, refusal.text);
}

static bool import_path(struct import_state *state, const char *path, struct error *error) {
    DIR *stream = opendir(path);
    if (stream == NULL)
        return import_profile(state, path, error);
    size_t count = 0;
    bool ok = true;
    for (const struct dirent *file; ok && (errno = 0, file = readdir(stream)) != NULL;) {
        if (fnmatch("*.profile", file->d_name, FNM_CASEFOLD | FNM_PERIOD) == 0) {
            ok = import_profile(state, directory_join_path(path, file->d_name).text, error);
            count++;
        }
    }
    ok = ok && (errno == 0 || error_set(error, "cannot read %s: %s", path, strerror(errno))) &&
         (count > 0 || error_set(error, "%s has no file whose name ends in .profile; name each file", path));
    closedir(stream);
    return ok;
}

static bool import_last_seen_row(void *opaque, const struct last_seen_row *row, struct error *error) {
    struct import_state *state = opaque;
    struct credential_db_entry entry = {.packed = row->packed, .relay_key_id = row->keys.relay_key_id};
    struct refusal ignored_refusal;
    if (entry.packed.length == 0)
        return true;
    bool is_registered, was_removed = false;
    if (!credential_db_find_by_hash(&state->credential_db, row->name, &(struct credential_db_entry){}, &is_registered,
                                    error) ||
        (!is_registered &&
         !credential_db_find_removed(&state->credential_db, row->name, &entry.credential, &was_removed, error)))
        return false;
    if (was_removed) /* adding it would undo --forget, and renew --all would extend it */
        return true;
    if (verify_entry(state, &entry, &ignored_refusal))
        return import_entry(state, &entry, error);
    state->untrusted_count++;
    return true;
}

/* Imports one entry of the credential directory, unless its name was removed from any node's credential database. */
static bool import_directory_entry(void *context, const struct signed_credential *packed, enum credential_source source,
                                   struct error *error) {
    struct import_state *state = context;
    struct credential unverified;
    if (source == CREDENTIAL_UNREGISTERED || !credential_decode_unverified(packed, &unverified))
        return true;
    uint64_t name = name_hash(unverified.group, unverified.name);
    struct last_seen_row row = {.name = name};
    if (!last_seen_db_find(&state->last_seen_db, name, &row, &(bool){false}, error))
        return false;
    row.packed = *packed;
    return import_last_seen_row(state, &row, error);
}

static bool import_credential_directory(struct import_state *state, struct error *error) {
    struct settings settings;
    if (!command_read_store_settings(state->directory, &settings, error))
        return false;
    if (!settings.store_enabled)
        return error_set(error, "store.enabled is off, so the relay has no credential directory; give the clients' "
                                "profiles to --add");
    struct engine *engine = command_open_store(state->directory, error);
    if (engine == NULL)
        return false;
    bool succeeded = credentials_list(engine, import_directory_entry, state, error);
    engine->ops->close(engine);
    return succeeded;
}

static bool begin_import(struct import_state *state, struct error *error) {
    return trust_read_authorities(state->directory, &state->trusted, error) &&
           credential_db_open(&state->credential_db, state->directory, DBFILE_WRITE, error);
}

/* Commits if `succeeded`, closes the database, prints the result and returns the exit code. */
static int finish_import(struct import_state *state, bool succeeded, struct error *error) {
    succeeded = succeeded && credential_db_commit(&state->credential_db, error);
    dbfile_close(&state->credential_db);
    if (!succeeded)
        return cli_report_error("nothing was added: %s", error->text);
    control_flush_to_store(state->directory);
    if (state->untrusted_count > 0)
        cli_print_message("skipped, as the relay saw no credential from an authority that it still trusts: %zu",
                          state->untrusted_count);
    cli_print_message("added to register.db: %zu; already present: %zu", state->added_count, state->existing_count);
    return CLI_OK;
}

int import_profiles(const char *directory, char *const *paths) {
    struct import_state state = {.directory = directory};
    struct error error;
    bool succeeded = begin_import(&state, &error);
    for (; succeeded && *paths != NULL; paths++)
        succeeded = import_path(&state, *paths, &error);
    return finish_import(&state, succeeded, &error);
}

int import_seen_clients(const char *directory) {
    struct import_state state = {.directory = directory};
    struct error error;
    control_flush_to_store(directory); /* The response follows the commit of every earlier handshake's credential. */
    bool succeeded = begin_import(&state, &error) &&
                     last_seen_db_open(&state.last_seen_db, directory, DBFILE_READ, &error) &&
                     import_credential_directory(&state, &error) &&
                     last_seen_db_for_each(&state.last_seen_db, import_last_seen_row, &state, &error);
    dbfile_close(&state.last_seen_db);
    return finish_import(&state, succeeded, &error);
}

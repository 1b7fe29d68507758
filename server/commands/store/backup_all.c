/* The snapshots are taken in this order: the store, the manifest, the credential database, and then the other files.
 * Each file is therefore at least as new as the versions recorded before it, and no lock is held while the store is
 * copied. */
#include "server/commands/store/backup_all.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/bytes.h"
#include "server/base/atomic_file.h"
#include "server/commands/store/archive.h"
#include "server/commands/store_access.h"
#include "server/credentials/dbfile.h"
#include "server/store/options.h"
#include "server/store/state_files.h"

enum { EXPORT_CACHE_BYTES = 4 << 20 };

struct backup {
    const char *directory;
    const struct settings *settings;
    struct archive archive;
};

static struct path get_temporary_path(const struct backup *backup) {
    struct path path;
    snprintf(path.text, sizeof path.text, "%s.snapshot", backup->archive.path);
    return path;
}

/* Opens `path` as the state directory's owner, so that root archives nothing that the relay cannot read. Sets *fd to -1
 * if the file is missing and not `is_required`. */
static bool open_source(const struct backup *backup, const char *path, bool is_required, int *fd, struct error *error) {
    *fd = -1;
    if (!directory_drop_privileges(directory_get_state_directory(backup->directory), error))
        return false;
    *fd = open(path, O_RDONLY | O_CLOEXEC);
    bool is_ok =
        *fd >= 0 || (errno == ENOENT && !is_required) || error_set(error, "cannot read %s: %s", path, strerror(errno));
    return directory_restore_privileges(error) && is_ok;
}

static bool add_store(struct backup *backup, struct store_row_counts *counts, struct error *error) {
    struct store_options options = store_options_from_settings(backup->settings, backup->directory);
    struct engine *source = nullptr;
    options.cache_bytes = EXPORT_CACHE_BYTES;
    if (options.url != nullptr && settings_should_open_store(backup->settings)) {
        struct manifest manifest;
        enum store_status status = command_open_postgres(&options, &source, error);
        if (status != STORE_OK) /* A relay that has never run has no store yet. */
            return status == STORE_MISSING && manifest_read(backup->directory, &manifest, error) &&
                   manifest.entries[MANIFEST_POSTGRESQL].version == 0;
    } else if (!path_exists(directory_get_state_path(backup->directory, STORE_FILE_NAME).text)) {
        if (backup->settings->store_enabled && !settings_should_open_store(backup->settings))
            cli_print_message(
                "warning: the store is not in this backup; back up the node that has backplane.store too");
        return true;
    }
    struct atomic_file snapshot;
    bool is_ok = atomic_file_open(&snapshot, get_temporary_path(backup).text, error) &&
                 store_write_snapshot(&options, source, &snapshot, counts, error) &&
                 archive_write_member(&backup->archive, STORE_FILE_NAME, snapshot.fd, error);
    atomic_file_close(&snapshot);
    if (source != nullptr)
        source->ops->close(source);
    return is_ok;
}

static bool add_manifest(struct backup *backup, struct error *error) {
    int fd;
    bool is_ok =
        open_source(backup, directory_get_state_path(backup->directory, DIRECTORY_MANIFEST).text, false, &fd, error);
    if (fd >= 0) {
        TEMP_FAILURE_RETRY(flock(fd, LOCK_SH));
        is_ok = is_ok && archive_write_member(&backup->archive, DIRECTORY_MANIFEST, fd, error);
        close(fd);
    }
    return is_ok;
}

static bool add_database(struct backup *backup, const char *name, struct error *error) {
    if (!path_exists(directory_get_state_path(backup->directory, name).text))
        return true;
    const struct dbfile_spec spec = {.file_name = name, .schema = "", .corrupt_hint = "restore it, or move it away"};
    struct dbfile db;
    int fd = -1;
    bool is_ok = dbfile_open(&db, &spec, backup->directory, DBFILE_READ, error) &&
                 dbfile_write_snapshot(&db, get_temporary_path(backup).text, &fd, error);
    dbfile_close(&db);
    is_ok = is_ok && archive_write_member(&backup->archive, name, fd, error);
    if (fd >= 0)
        close(fd);
    return is_ok;
}

/* Files that are only ever replaced by a rename, so that an open descriptor is a snapshot. */
struct source_list {
    struct {
        char name[ARCHIVE_NAME_BYTES];
        int fd;
    } items[ARCHIVE_MAX_MEMBERS];
    size_t count;
};

/* Adds the file `path` to `list` as the member `name`, unless `list` has that name already. */
static bool list_source(const struct backup *backup, struct source_list *list, const char *name, struct path path,
                        bool is_required, struct error *error) {
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i].name, name) == 0)
            return true;
    snprintf(list->items[list->count].name, ARCHIVE_NAME_BYTES, "%s", name);
    bool is_ok = open_source(backup, path.text, is_required, &list->items[list->count].fd, error);
    list->count += list->items[list->count].fd >= 0;
    return is_ok;
}

static bool list_sources(const struct backup *backup, struct source_list *list, struct error *error) {
    const struct settings *settings = backup->settings;
    const char *directory = backup->directory;
    const struct {
        const char *name;
        bool is_required;
    } files[] = {
        {DIRECTORY_SETTINGS, true},
        {DIRECTORY_RELAY_KEY, true},
        {DIRECTORY_RELAY_PUBLIC, false},
        {DIRECTORY_AUTHORITIES, true},
        {DIRECTORY_REVOKED, true},
        {DIRECTORY_BACKPLANE_KEY, settings_have_backplane(settings)},
        {STORE_KEY_NAME, settings_should_open_store(settings)},
        {settings->store_password_file, false},
        {settings->backplane_password_file, false},
        {settings->backplane_credentials, false},
        {settings->backplane_ca_file, false},
        {settings->backplane_cert_file, false},
        {settings->backplane_key_file, false},
    };
    bool is_ok = true;
    for (size_t i = 0; is_ok && i < COUNT_OF(files); i++) {
        const char *name = files[i].name;
        if (archive_is_valid_name(name))
            is_ok = list_source(backup, list, name, directory_join_path(directory, name), files[i].is_required, error);
        else if (name[0] != '\0')
            cli_print_message("warning: %s is not in this backup, since it is not directly in %s", name, directory);
    }
    for (unsigned slot = 1; is_ok && slot < CONFIG_MAX_RELAY_KEYS; slot++) {
        struct path path = directory_get_key_path(directory, DIRECTORY_RELAY_KEY, slot);
        is_ok = list_source(backup, list, strrchr(path.text, '/') + 1, path, false, error);
    }
    if (is_ok && directory_get_state_directory(directory) != directory)
        is_ok = list_source(backup, list, ARCHIVE_STATE_REVOKED, directory_get_state_path(directory, DIRECTORY_REVOKED),
                            false, error);
    return is_ok && list_source(backup, list, DIRECTORY_RENEWALS,
                                directory_get_state_path(directory, DIRECTORY_RENEWALS), false, error);
}

/* Adds the settings, keys and lists. The directory is locked while they are opened, so that no key rotation is half
 * done. */
static bool add_regular_files(struct backup *backup, struct error *error) {
    struct source_list list = {};
    int lock_fd = open(backup->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock_fd < 0)
        return error_set(error, "cannot open %s: %s", backup->directory, strerror(errno));
    TEMP_FAILURE_RETRY(flock(lock_fd, LOCK_SH));
    bool is_ok = list_sources(backup, &list, error);
    close(lock_fd);
    for (size_t i = 0; i < list.count; i++) {
        is_ok = is_ok && archive_write_member(&backup->archive, list.items[i].name, list.items[i].fd, error);
        close(list.items[i].fd);
    }
    return is_ok;
}

/* Fails if the relay could not start from its files, since such a backup might replace a good one. */
static bool verify_relay(const char *directory, const struct settings *settings, struct error *error) {
    struct cli_list no_overrides = {};
    if (!directory_drop_privileges(directory_get_state_directory(directory), error))
        return false;
    struct config_snapshot *config = config_load(directory, &no_overrides, nullptr, error);
    bool is_valid = config != nullptr && state_files_verify(directory, settings, config, false, error);
    config_free(config);
    return is_valid && directory_restore_privileges(error);
}

bool backup_write_archive(const char *directory, const struct settings *settings, const char *path,
                          struct store_row_counts *counts, struct error *error) {
    *counts = (struct store_row_counts){};
    if (!verify_relay(directory, settings, error))
        return false;
    struct atomic_file output;
    bool is_ok = atomic_file_open(&output, path, error);
    struct backup backup = {directory, settings, {.fd = output.fd, .path = path}};
    is_ok = is_ok && archive_write_start(&backup.archive, error) && add_store(&backup, counts, error) &&
            add_manifest(&backup, error) && add_database(&backup, DIRECTORY_CREDENTIAL_DB, error) &&
            add_database(&backup, DIRECTORY_LAST_SEEN_DB, error) && add_regular_files(&backup, error) &&
            archive_write_end(&backup.archive, error) && atomic_file_commit(&output, error);
    atomic_file_close(&output);
    return is_ok;
}

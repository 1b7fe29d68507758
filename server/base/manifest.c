#include "server/base/manifest.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/units.h"
#include "server/base/directory.h"
#include "server/base/listfile.h"

/* The file is overwritten in place, which needs no free block. It fits in one sector, so that write is atomic. */
enum { MANIFEST_SECTOR_BYTES = 512, MANIFEST_MAX_BYTES = 65536 };

const char *manifest_get_name(enum manifest_id id) {
    static const char *const names[MANIFEST_ENTRY_COUNT] = {
        [MANIFEST_REVOKED] = DIRECTORY_REVOKED,
        [MANIFEST_RENEWALS] = DIRECTORY_RENEWALS,
        [MANIFEST_CREDENTIAL_DB] = DIRECTORY_CREDENTIAL_DB,
        [MANIFEST_STORE_FILE] = "store.mdb",
        [MANIFEST_POSTGRESQL] = "postgresql",
        [MANIFEST_SUPERSEDED] = "superseded",
        [MANIFEST_AUTHORITY] = "authority",
    };
    return names[id];
}

static bool parse_entry(void *context, const char *line, struct error *error) {
    struct manifest *manifest = context;
    char name[32], version[32], reset_us[32];
    struct manifest_entry entry;
    if (sscanf(line, "%31s %31s %31s", name, version, reset_us) != 3)
        return error_set(error, "expected NAME VERSION RESET_TIME");
    if (!units_parse(UNIT_COUNT, version, 0, INT64_MAX, &entry.version, error) ||
        !units_parse(UNIT_COUNT, reset_us, 0, INT64_MAX, &entry.reset_us, error))
        return false;
    for (enum manifest_id id = 0; id < MANIFEST_ENTRY_COUNT; id++)
        if (strcasecmp(name, manifest_get_name(id)) == 0)
            manifest->entries[id] = entry;
    return true;
}

/* Takes the flock `operation` on `fd`, which is `path` opened, and parses the file. An empty file has no entries. */
static bool lock_and_parse(int fd, int operation, const char *path, struct manifest *manifest, struct error *error) {
    struct stat status;
    if (fd < 0 || TEMP_FAILURE_RETRY(flock(fd, operation)) != 0 || fstat(fd, &status) != 0)
        return error_set(error, "cannot open %s: %s", path, strerror(errno));
    if (status.st_size == 0 || listfile_read(path, MANIFEST_MAX_BYTES, parse_entry, manifest, error))
        return true;
    *manifest = (struct manifest){};
    error_prefix(error, "the manifest is corrupt; delete it to accept the state files as they are");
    return false;
}

bool manifest_read(const char *directory, struct manifest *manifest, struct error *error) {
    struct path path = directory_get_state_path(directory, DIRECTORY_MANIFEST);
    *manifest = (struct manifest){};
    int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT || error_set(error, "cannot open %s: %s", path.text, strerror(errno));
    bool is_read = lock_and_parse(fd, LOCK_SH, path.text, manifest, error);
    close(fd);
    return is_read;
}

bool manifest_check_version(const char *directory, const struct manifest *manifest, enum manifest_id id,
                            uint64_t version, struct error *error) {
    static const char *const consequences[MANIFEST_ENTRY_COUNT] = {
        [MANIFEST_REVOKED] = "revoked clients would be admitted",
        [MANIFEST_RENEWALS] = "clients would get back their earlier rights and expiry",
        [MANIFEST_CREDENTIAL_DB] = "enrolled clients would not be renewed",
        [MANIFEST_STORE_FILE] = "all stored messages and values would be lost",
    };
    if (version >= manifest->entries[id].version)
        return true;
    const char *name = manifest_get_name(id);
    struct path path = directory_get_state_path(directory, name);
    return error_set(error,
                     "%s is %s, so %s; put the latest copy back, or use throngd restore with a backup; to accept the "
                     "loss, run: throngd accept-loss %s --dir %s",
                     path.text, path_exists(path.text) ? "older than this relay has recorded" : "missing",
                     consequences[id], name, directory);
}

static bool write_entries(int fd, const struct manifest *manifest) {
    char text[MANIFEST_SECTOR_BYTES];
    size_t length = (size_t)snprintf(text, sizeof text, "# Written by throngd: NAME VERSION RESET_TIME\nformat 1\n");
    for (enum manifest_id id = 0; id < MANIFEST_ENTRY_COUNT; id++)
        length +=
            (size_t)snprintf(text + length, sizeof text - length, "%-11s %19" PRIu64 " %19" PRIu64 "\n",
                             manifest_get_name(id), manifest->entries[id].version, manifest->entries[id].reset_us);
    length += (size_t)snprintf(text + length, sizeof text - length, "end\n");
    return pwrite(fd, text, length, 0) == (ssize_t)length && ftruncate(fd, (off_t)length) == 0 && fsync(fd) == 0;
}

enum update_mode {
    UPDATE_RAISE, /* set the version if that increases it */
    UPDATE_SET,   /* set the version; a decrease is a reset */
    UPDATE_RESET, /* set the version, always as a reset */
    UPDATE_MERGE, /* replace the entry if the update is newer */
};

static struct manifest_entry apply_update(struct manifest_entry entry, struct manifest_entry update,
                                          enum update_mode mode) {
    if (mode == UPDATE_MERGE)
        return manifest_entry_is_newer(update, entry) ? update : entry;
    uint64_t version = MIN(update.version, (uint64_t)INT64_MAX);
    if (mode == UPDATE_RAISE)
        version = MAX(version, entry.version);
    if (mode == UPDATE_RESET || version < entry.version)
        entry.reset_us = MAX(clock_wall_us(), entry.reset_us + 1);
    entry.version = version;
    return entry;
}

/* Applies `update` to entry `id` under the file's exclusive lock, and saves the file if the entry changed. */
static bool update_entry(const char *directory, enum manifest_id id, struct manifest_entry update,
                         enum update_mode mode, struct error *error) {
    struct path path = directory_get_state_path(directory, DIRECTORY_MANIFEST);
    if (!directory_create_file(directory_get_state_directory(directory), path.text, 0644, error))
        return false;
    struct manifest manifest = {};
    int fd = open(path.text, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    bool is_saved = lock_and_parse(fd, LOCK_EX, path.text, &manifest, error);
    struct manifest_entry entry = apply_update(manifest.entries[id], update, mode);
    if (is_saved && manifest_entry_is_newer(entry, manifest.entries[id])) {
        manifest.entries[id] = entry;
        is_saved = write_entries(fd, &manifest) || error_set(error, "cannot write %s: %s", path.text, strerror(errno));
    }
    if (fd >= 0)
        close(fd);
    return is_saved;
}

void manifest_raise_version(const char *directory, enum manifest_id id, uint64_t version) {
    if (version > 0)
        update_entry(directory, id, (struct manifest_entry){.version = version}, UPDATE_RAISE, &(struct error){});
}

void manifest_set_version(const char *directory, enum manifest_id id, uint64_t version) {
    update_entry(directory, id, (struct manifest_entry){.version = version}, UPDATE_SET, &(struct error){});
}

void manifest_merge_entry(const char *directory, enum manifest_id id, struct manifest_entry entry) {
    update_entry(directory, id, entry, UPDATE_MERGE, &(struct error){});
}

bool manifest_reset_version(const char *directory, enum manifest_id id, uint64_t version, struct error *error) {
    return update_entry(directory, id, (struct manifest_entry){.version = version}, UPDATE_RESET, error);
}

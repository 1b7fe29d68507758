#include "server/commands/credentials/issuing.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/bytes.h"
#include "server/config/trust.h"
#include "server/store/state_files.h"

enum { SUMMARY_MAX_NAMES = 3 };

uint32_t issuing_get_expiry_s(uint64_t now_us, uint64_t lifetime_ms) {
    return (uint32_t)MIN((now_us / 1000 + MIN(lifetime_ms, UINT64_MAX / 2) + 999) / 1000, UINT32_MAX);
}

/* Returns whether this process can read root's files without being root, as throngd-renew.service can. */
static bool has_read_capability() {
    return prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET, (long)CAP_DAC_READ_SEARCH, 0L, 0L) == 1;
}

static bool is_root_owned(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_uid == 0;
}

bool issuing_has_protected_key(const char *directory) {
    bool has_root_key = false;
    for (unsigned slot = 0; slot < CREDENTIAL_MAX_AUTHORITIES; slot++)
        has_root_key |= is_root_owned(directory_get_key_path(directory, DIRECTORY_AUTHORITY_KEY, slot).text);
    return has_root_key && !is_root_owned(directory);
}

bool issuing_read_trusted(const char *directory, struct authorities *trusted, struct error *error) {
    if (!trust_read_authorities(directory, trusted, error))
        return false;
    /* The capability counts too, since the directory's owner could rename the keys during this check. */
    if (!issuing_has_protected_key(directory) && (!has_read_capability() || is_root_owned(directory)))
        return true;
    struct path path = directory_join_path(directory, DIRECTORY_AUTHORITIES);
    struct stat status;
    int fd = open(path.text, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    bool is_protected = fd >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == 0 &&
                        (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
    char descriptor_path[32]; /* names the file that was checked, even if `path` has been replaced since */
    snprintf(descriptor_path, sizeof descriptor_path, "/proc/self/fd/%d", fd);
    bool is_read = is_protected ? trust_read_key_list(descriptor_path, trusted, error)
                                : error_set(error,
                                            "the authority's key belongs to root, but another user can write %s; "
                                            "verify the keys that it lists, then give it owner root and mode 644",
                                            path.text);
    if (fd >= 0)
        close(fd);
    return is_read;
}

bool issuing_import_manifest_replica(const char *directory, struct error *error) {
    struct settings settings;
    bool is_root = geteuid() == 0; /* the systemd units forbid seteuid */
    if (directory_is_served(directory) || !issuing_is_relay_directory(directory) ||
        !directory_drop_privileges(directory_get_state_directory(directory), &(struct error){}))
        return true;
    /* With the capability, store.password_file could name a file that the directory's owner must not obtain. */
    if (config_read_settings(directory, nullptr, &settings, &(struct error){}) &&
        !(settings_use_postgres(&settings) && has_read_capability()))
        state_files_import_replica(directory, &settings, false);
    return !is_root || directory_restore_privileges(error);
}

bool issuing_read_authority(const char *directory, const char *path, const struct authorities *trusted,
                            struct keypair *authority, struct error *error) {
    struct path default_path = directory_join_path(directory, DIRECTORY_AUTHORITY_KEY);
    if (path == NULL && !path_exists(default_path.text))
        return error_set(error, "%s is missing; name the authority's key with --authority FILE", default_path.text);
    path = path != NULL ? path : default_path.text;
    char hex[KEY_HEX_BYTES];
    return keyfile_read(path, KEY_AUTHORITY, authority, error) &&
           (authorities_contain(trusted, authority->public) ||
            error_set(error,
                      "the relay does not trust %s; use its own authority, or add %s to %s/" DIRECTORY_AUTHORITIES,
                      path, key_to_hex(authority->public, hex), directory));
}

bool issuing_read_revocations(const char *directory, struct revocations **revocations, struct error *error) {
    *revocations = NULL;
    return !path_exists(directory_join_path(directory, DIRECTORY_REVOKED).text) ||
           (*revocations = revocations_read(directory, error)) != NULL;
}

bool issuing_is_revoked(const struct revocations *revocations, const struct credential *credential) {
    return revocations_cover(revocations, credential->group, name_hash(credential->group, credential->name),
                             credential->issued_us);
}

bool issuing_is_relay_directory(const char *directory) {
    return path_exists(directory_join_path(directory, DIRECTORY_RELAY_KEY).text);
}

struct revocation issuing_make_revocation(const struct named_client *client, uint64_t until_us) {
    struct revocation revocation = {.until_us = until_us};
    memcpy(revocation.group, client->group, NAME_BYTES);
    memcpy(revocation.name, client->name, NAME_BYTES);
    return revocation;
}

void name_summary_add(struct name_summary *summary, const char *name) {
    size_t length = strlen(summary->text);
    if (summary->count++ < SUMMARY_MAX_NAMES)
        snprintf(summary->text + length, sizeof summary->text - length, "%s%s", length > 0 ? ", " : "", name);
}

const char *name_summary_format(struct name_summary *summary) {
    size_t length = strlen(summary->text);
    if (summary->count > SUMMARY_MAX_NAMES)
        snprintf(summary->text + length, sizeof summary->text - length, " and %zu more",
                 summary->count - SUMMARY_MAX_NAMES);
    return summary->text;
}

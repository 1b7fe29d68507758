#include "server/base/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/textfile.h"

enum { RUNNING_MAX_BYTES = 512 };

struct path directory_join_path(const char *directory, const char *name) {
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", directory, name);
    return path;
}

const char *directory_get_state_directory(const char *directory) {
    const char *state_directory = getenv("THRONGD_STATE");
    return state_directory != NULL && state_directory[0] != '\0' ? state_directory : directory;
}

struct path directory_get_state_path(const char *directory, const char *name) {
    return directory_join_path(directory_get_state_directory(directory), name);
}

struct path directory_get_key_path(const char *directory, const char *name, unsigned slot) {
    char numbered[NAME_MAX];
    snprintf(numbered, sizeof numbered, "%s.%u", name, slot);
    return directory_join_path(directory, slot > 0 ? numbered : name);
}

bool path_exists(const char *path) {
    return lstat(path, &(struct stat){0}) == 0 || errno != ENOENT;
}

bool directory_create_file(const char *directory, const char *path, mode_t mode, struct error *error) {
    struct stat owner;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0)
        return errno == EEXIST || error_set(error, "cannot write %s: %s", path, strerror(errno));
    bool is_created = geteuid() != 0 || (stat(directory, &owner) == 0 && fchown(fd, owner.st_uid, owner.st_gid) == 0) ||
                      error_set(error, "cannot write %s: %s", path, strerror(errno));
    close(fd);
    return is_created && textfile_sync_parent(path, error);
}

bool directory_create(const char *path, struct error *error) {
    struct path prefix = directory_join_path(path, "");
    for (char *slash = strchr(prefix.text + 1, '/'); slash != nullptr; slash = strchr(slash + 1, '/')) {
        bool is_last = slash[strspn(slash, "/")] == '\0';
        *slash = '\0';
        bool is_created = mkdir(prefix.text, is_last ? 0700 : 0777) == 0;
        if (!is_created && errno != EEXIST)
            return error_set(error, "cannot create %s: %s", prefix.text, strerror(errno));
        if (is_created && !textfile_sync_parent(prefix.text, error))
            return false;
        *slash = '/';
    }
    return true;
}

static int open_directory(const char *directory) {
    return open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static bool is_locked_by_another(int fd) {
    struct flock lock = {.l_type = F_WRLCK};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* Returns whether another open file description holds a lock on `fd`, and closes `fd`. Returns false if `fd` is
 * negative. */
static bool test_lock_and_close(int fd) {
    if (fd < 0)
        return false;
    bool locked = is_locked_by_another(fd);
    close(fd);
    return locked;
}

static bool may_write(const char *path) {
    return faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0;
}

bool directory_check_state(const char *directory, bool opens_store, struct error *error) {
    const char *state_directory = directory_get_state_directory(directory);
    struct path lock = directory_join_path(state_directory, DIRECTORY_LOCK);
    int fd = open_directory(state_directory);
    if (fd < 0)
        return error_set(error, "cannot open %s: %s; %s", state_directory, strerror(errno),
                         state_directory == directory ? "run throngd as its owner"
                                                      : "create that directory, or change THRONGD_STATE");
    close(fd);
    if (!opens_store || (may_write(state_directory) && (may_write(lock.text) || errno == ENOENT)))
        return true;
    return error_set(error,
                     "cannot write in %s: %s; run throngd as its owner, set THRONGD_STATE to a writable directory, or "
                     "set store.enabled = off",
                     state_directory, strerror(errno));
}

/* If the lock file cannot be created, a read lock on the directory is used. Relays may share a read-only directory. */
int directory_acquire_serve_lock(const char *directory, bool opens_store, struct error *error) {
    if (!directory_check_state(directory, opens_store, error))
        return -1;
    const char *state_directory = directory_get_state_directory(directory);
    struct path path = directory_join_path(state_directory, DIRECTORY_LOCK);
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    bool has_file = fd >= 0;
    if (!has_file)
        fd = open_directory(state_directory);
    bool locked = fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = has_file ? F_WRLCK : F_RDLCK}) == 0;
    int error_number = locked ? EAGAIN : errno;
    if (locked && !(has_file ? test_lock_and_close(open_directory(state_directory))
                             : may_write(state_directory) && is_locked_by_another(fd)))
        return fd;
    if (error_number == EAGAIN || error_number == EACCES)
        error_format(error, "another throngd is already serving %s; stop it, or serve a copy of the directory",
                     state_directory);
    else
        error_format(error, "cannot lock %s: %s; keep the directory on a local disk", path.text,
                     strerror(error_number));
    if (fd >= 0)
        close(fd);
    return -1;
}

bool directory_is_served(const char *directory) {
    int fd = open(directory_get_state_path(directory, DIRECTORY_LOCK).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0 && errno == EACCES)
        return true; /* A relay may be running; connecting to its socket will report the permission error. */
    return test_lock_and_close(fd) || test_lock_and_close(open_directory(directory_get_state_directory(directory)));
}

bool directory_drop_privileges(const char *directory, struct error *error) {
    struct stat status;
    if (stat(directory, &status) != 0)
        return error_set(error, "cannot open %s: %s; check --dir", directory, strerror(errno));
    if (geteuid() != 0 || status.st_uid == 0)
        return true;
    return (setegid(status.st_gid) == 0 && seteuid(status.st_uid) == 0) ||
           error_set(error, "cannot act as the owner of %s: %s; run this as that user", directory, strerror(errno));
}

bool directory_restore_privileges(struct error *error) {
    return (seteuid(getuid()) == 0 && setegid(getgid()) == 0) ||
           error_set(error, "cannot change back to user %u: %s", getuid(), strerror(errno));
}

bool directory_acquire_write_lock(const char *directory, struct error *error) {
    if (!directory_drop_privileges(directory, error))
        return false;
    int fd = open_directory(directory);
    return (fd >= 0 && TEMP_FAILURE_RETRY(flock(fd, LOCK_EX)) == 0) ||
           error_set(error, "cannot open %s: %s; check --dir, and run this as its owner", directory, strerror(errno));
}

int directory_try_write_lock(const char *directory) {
    int fd = open_directory(directory);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) == 0)
        return fd;
    close(fd);
    return -1;
}

bool directory_write_running_file(const char *directory, const union netaddr *listen, const union netaddr *admin,
                                  struct error *error) {
    char text[RUNNING_MAX_BYTES], listen_text[NETADDR_TEXT_MAX], admin_text[NETADDR_TEXT_MAX];
    int length = snprintf(text, sizeof text, "[running]\nformat = 1\npid = %d\nlisten = %s\nadmin = %s\n", getpid(),
                          netaddr_format(listen, listen_text),
                          admin->any.sa_family == AF_UNSPEC ? "off" : netaddr_format(admin, admin_text));
    return textfile_write(directory_get_state_path(directory, DIRECTORY_RUNNING).text, text, (size_t)length, 0644,
                          TEXTFILE_REPLACE_NO_SYNC, error);
}

static bool parse_listen_setting(void *listen, const char *section, const char *key, const char *value,
                                 struct error *error) {
    return strcmp(section, "running") != 0 || strcmp(key, "listen") != 0 || netaddr_resolve(value, listen, error);
}

bool directory_read_running_file(const char *directory, union netaddr *listen) {
    struct path path = directory_get_state_path(directory, DIRECTORY_RUNNING);
    struct textfile file;
    struct error ignored_error;
    if (!directory_is_served(directory) || !textfile_read(path.text, RUNNING_MAX_BYTES, &file, &ignored_error))
        return false;
    bool is_read =
        textfile_parse_settings(path.text, file.text, file.length, parse_listen_setting, listen, &ignored_error);
    textfile_free(&file);
    return is_read;
}

/* The relay's directory: its file names, its locks, and the file "running", which describes the serving process. */
#ifndef THRONG_SERVER_BASE_DIRECTORY_H
#define THRONG_SERVER_BASE_DIRECTORY_H

#include <limits.h>
#include <sys/types.h>

#include "common/netaddr.h"

#define DIRECTORY_SETTINGS "throngd.conf"
#define DIRECTORY_RELAY_KEY "relay.key"
#define DIRECTORY_RELAY_PUBLIC "relay.pub"
#define DIRECTORY_AUTHORITY_KEY "authority.key"
#define DIRECTORY_BACKPLANE_KEY "backplane.key"
#define DIRECTORY_AUTHORITIES "authorities"
#define DIRECTORY_REVOKED "revoked"
#define DIRECTORY_CREDENTIAL_DB "register.db"
#define DIRECTORY_RENEWALS "renewals"
#define DIRECTORY_LAST_SEEN_DB "seen.db"
#define DIRECTORY_REFUSALS "refusals.db"
#define DIRECTORY_TICKET_KEYS "ticket.keys"
#define DIRECTORY_MANIFEST "manifest"
#define DIRECTORY_RESTORE_MARKER "restoring"
#define DIRECTORY_RUNNING "running"
#define DIRECTORY_LOCK "lock"
#define DIRECTORY_SOCKET "control.sock"

struct path {
    char text[PATH_MAX + 1]; /* a truncated path exceeds PATH_MAX, so every system call rejects it */
};

/* Returns "`directory`/`name`". */
struct path directory_join_path(const char *directory, const char *name);

/* Returns the directory of the files that change while a relay runs: $THRONGD_STATE if set, otherwise the pointer
 * `directory` itself. This lets `directory`, with the settings and keys, be read-only. */
const char *directory_get_state_directory(const char *directory);

/* Returns the path of the file `name` in the state directory. */
struct path directory_get_state_path(const char *directory, const char *name);

/* Returns the path of key file `name` in `slot`. Slot 0 is the current key; rotated keys are "relay.key.1" and so
 * on. */
struct path directory_get_key_path(const char *directory, const char *name, unsigned slot);

/* Returns false only if lstat(`path`) gives ENOENT. Any other error is left for the code that reads the file to
 * report. */
bool path_exists(const char *path);

/* Creates the empty file `path` in `directory` with `mode`, unless it exists, and syncs `directory`. If root creates
 * it, it belongs to the owner of `directory`. */
bool directory_create_file(const char *directory, const char *path, mode_t mode, struct error *error);

/* Creates the directory `path` with mode 0700, and any missing parents, and syncs each new entry. */
bool directory_create(const char *path, struct error *error);

/* Checks that the state directory can be opened and, if `opens_store`, written. */
bool directory_check_state(const char *directory, bool opens_store, struct error *error);

/* Locks the state directory for one running relay. Returns a descriptor that holds the lock until it is closed, or -1
 * with `error` set. */
int directory_acquire_serve_lock(const char *directory, bool opens_store, struct error *error);

/* Returns whether a relay holds the serve lock. Also true if permission to open the lock file is denied. */
bool directory_is_served(const char *directory);

/* If the effective user is root, switches to the user and group that own `directory`, so that the relay can read the
 * files written afterwards. `directory` is the one to be modified: the relay's directory or its state directory. */
bool directory_drop_privileges(const char *directory, struct error *error);

/* Undoes directory_drop_privileges: restores the real user and group IDs. */
bool directory_restore_privileges(struct error *error);

/* Calls directory_drop_privileges, then blocks until it has the exclusive write lock on `directory`, which is held
 * until the process exits. Pass the directory to be modified: the relay's directory or its state directory. */
bool directory_acquire_write_lock(const char *directory, struct error *error);

/* Acquires the write lock on `directory` without blocking, for the running relay. Returns a descriptor that holds the
 * lock until it is closed, or -1 if a command holds it or `directory` cannot be opened. */
int directory_try_write_lock(const char *directory);

/* Writes the process ID and the bound addresses to the file "running". `admin` may be AF_UNSPEC. */
bool directory_write_running_file(const char *directory, const union netaddr *listen, const union netaddr *admin,
                                  struct error *error);

/* Reads `*listen` from the file "running". Returns false, leaving `*listen` unchanged, if no relay serves
 * `directory`. */
bool directory_read_running_file(const char *directory, union netaddr *listen);

#endif

/* Reads the password for an external service from a file. */
#ifndef THRONG_SERVER_BASE_PASSWORD_H
#define THRONG_SERVER_BASE_PASSWORD_H

#include "common/error.h"
#include "server/base/directory.h"

enum { PASSWORD_MAX_FILE_BYTES = 16384 };

/* The owner must wipe it after use. */
struct password {
    char text[PASSWORD_MAX_FILE_BYTES + 1];
};

/* Returns `path`, a setting's value, resolved against the relay's `directory` unless it is absolute. */
struct path resolve_setting_path(const char *directory, const char *path);

/* Reads the single line of the file `path` into `password`, without a BOM or surrounding whitespace. */
bool password_read(const char *directory, const char *path, struct password *password, struct error *error);

/* Returns whether `host`, a name or an IP address, is this machine's loopback interface, so that a password sent to it
 * crosses no network. It does no name lookup: the only such name is localhost. */
bool is_loopback_host(const char *host);

#endif

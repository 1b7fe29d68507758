/* The file that backup --all writes: a ustar archive of regular files, without directories. Its first member is FORMAT,
 * and its last is SHA256SUMS, as sha256sum prints it for all the others. It is read and written in constant memory. */
#ifndef THRONG_SERVER_COMMANDS_STORE_ARCHIVE_H
#define THRONG_SERVER_COMMANDS_STORE_ARCHIVE_H

#include <stddef.h>

#include "common/error.h"

/* The member that holds the state directory's revocation list, if THRONGD_STATE is set. */
#define ARCHIVE_STATE_REVOKED "revoked.state"

enum { ARCHIVE_MAX_MEMBERS = 32, ARCHIVE_NAME_BYTES = 100 };

/* Set the first two fields, and zero the rest. */
struct archive {
    int fd;           /* borrowed; read or written sequentially */
    const char *path; /* for error messages */
    size_t member_count, checksums_length;
    char checksums[ARCHIVE_MAX_MEMBERS * (ARCHIVE_NAME_BYTES + 68)];
};

/* Returns whether `name` can be a member's: it is short enough, is not hidden, and has no slash. */
bool archive_is_valid_name(const char *name);

/* Writes the first member. */
bool archive_write_start(struct archive *archive, struct error *error);

/* Adds the whole regular file `source_fd` as the member `name`. The file must not change meanwhile. */
bool archive_write_member(struct archive *archive, const char *name, int source_fd, struct error *error);

/* Writes the checksums and the end marker. It does not sync. */
bool archive_write_end(struct archive *archive, struct error *error);

/* Extracts each member into the empty directory `directory_fd`, with mode 0600, and syncs it. Returns false if the
 * archive is truncated or corrupt; the extracted files must not be used then. */
bool archive_extract_members(struct archive *archive, int directory_fd, struct error *error);

#endif

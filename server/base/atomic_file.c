#include "server/base/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/textfile.h"

bool atomic_file_open(struct atomic_file *file, const char *target, struct error *error) {
    *file = (struct atomic_file){.fd = -1};
    if (path_exists(target))
        return error_set(error, "%s already exists; move it away or name another path", target);
    snprintf(file->target.text, sizeof file->target.text, "%s", target);
    struct path parent = file->target;
    file->fd = open(dirname(parent.text), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    snprintf(file->path.text, sizeof file->path.text, "/proc/self/fd/%d", file->fd);
    if (file->fd >= 0 && path_exists(file->path.text))
        return true;
    if (file->fd >= 0)
        close(file->fd);
    snprintf(file->path.text, sizeof file->path.text, "%s.partial", target);
    file->fd = open(file->path.text, O_CREAT | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600);
    file->is_named = file->fd >= 0 && flock(file->fd, LOCK_EX | LOCK_NB) == 0;
    return (file->is_named && ftruncate(file->fd, 0) == 0) ||
           error_set(error, "cannot write %s: %s", target, strerror(errno));
}

bool atomic_file_commit(struct atomic_file *file, struct error *error) {
    const char *source = file->path.text, *target = file->target.text;
    if (fsync(file->fd) != 0 ||
        (file->is_named ? rename(source, target) : linkat(AT_FDCWD, source, AT_FDCWD, target, AT_SYMLINK_FOLLOW)) != 0)
        return error_set(error, "cannot write %s: %s", target, strerror(errno));
    file->is_named = false;
    /* The link count is part of the inode. */
    return (fsync(file->fd) == 0 || error_set(error, "cannot write %s: %s", target, strerror(errno))) &&
           textfile_sync_parent(target, error);
}

void atomic_file_close(struct atomic_file *file) {
    if (file->is_named)
        unlink(file->path.text);
    if (file->fd >= 0)
        close(file->fd);
}

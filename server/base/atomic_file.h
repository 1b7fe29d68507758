/* A private output file that appears at its path only when it is complete. Until then it has no name, so a process that
 * is killed leaves nothing behind. Where the file system cannot do that, it is PATH.partial, which the next attempt
 * reuses. */
#ifndef THRONG_SERVER_BASE_ATOMIC_FILE_H
#define THRONG_SERVER_BASE_ATOMIC_FILE_H

#include "server/base/directory.h"

struct atomic_file {
    int fd;
    struct path path;   /* opens the temporary file */
    struct path target; /* where atomic_file_commit links it */
    bool is_named;      /* `path` is a directory entry, which atomic_file_close removes */
};

/* Creates an empty temporary file with mode 0600 for the path `target`, which must not exist. Call atomic_file_close
 * even on failure. */
bool atomic_file_open(struct atomic_file *file, const char *target, struct error *error);

/* Syncs `file`, links it at its target path, and syncs the parent directory. */
bool atomic_file_commit(struct atomic_file *file, struct error *error);

/* Closes `file`, and discards it unless it was committed. */
void atomic_file_close(struct atomic_file *file);

#endif

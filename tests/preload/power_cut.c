/* Copies only what has been synced of store.mdb and its write-ahead log to the directory $DISK, whose files thus equal
 * the store's after a power failure. */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

#include "tests/preload/hold.h"

enum { PAGE_BYTES = 4096, META_PAGE_COUNT = 2 };

/* Writes to `path` the name of the file that is open as `fd`, and returns its last component. */
static const char *get_file_name(int fd, char path[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = '\0';
    return basename(path);
}

/* Writes `length` bytes at `offset` of the file `name` in $DISK. */
static void write_to_disk(const char *name, const void *bytes, size_t length, off_t offset) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", get_required_variable("DISK"), name);
    int disk_fd = open(path, O_WRONLY | O_CREAT, 0600);
    if (disk_fd < 0)
        abort();
    syscall(SYS_pwrite64, disk_fd, bytes, length, offset);
    close(disk_fd);
}

/* Skips LMDB's meta pages, which it writes through a descriptor with O_DSYNC. */
int fdatasync(int fd) {
    char path[PATH_MAX], page[PAGE_BYTES];
    const char *name = get_file_name(fd, path);
    int source_fd = strncmp(name, "store.", strlen("store.")) == 0 ? open(path, O_RDONLY) : -1;
    if (source_fd < 0)
        return 0;
    off_t offset = strcmp(name, "store.mdb") == 0 ? (off_t)META_PAGE_COUNT * PAGE_BYTES : 0;
    for (ssize_t length; (length = pread(source_fd, page, sizeof page, offset)) > 0; offset += length)
        write_to_disk(name, page, (size_t)length, offset);
    return close(source_fd);
}

ssize_t pwrite(int fd, const void *bytes, size_t length, off_t offset) {
    char path[PATH_MAX];
    if (fcntl(fd, F_GETFL) & O_DSYNC)
        write_to_disk(get_file_name(fd, path), bytes, length, offset);
    return syscall(SYS_pwrite64, fd, bytes, length, offset);
}

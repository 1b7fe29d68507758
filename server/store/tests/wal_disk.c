#include "server/store/tests/wal_disk.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/testing.h"
#include "server/base/directory.h"
#include "server/store/store.h"

constexpr size_t SECTOR_BYTES = 512;
constexpr size_t MAX_FILE_BYTES = 16 << 20;
constexpr size_t MAX_FILES = 256;

struct file {
    ino_t inode;
    int fd; /* keeps the inode readable, and its number unique, after an unlink */
    bool is_log;
    uint8_t *durable_bytes;
    size_t durable_size, capacity;
    bool is_dirty[MAX_FILE_BYTES / SECTOR_BYTES];
};

struct directory_entry {
    char name[NAME_MAX + 1];
    struct file *current, *durable; /* NULL if the name is absent */
};

struct disk disk;

static const char *tracked_directory;
static bool is_in_crash_point;
static struct file *files[MAX_FILES];
static struct directory_entry entries[MAX_FILES];
static size_t file_count, entry_count;

/* Returns the definition of `name` that this file overrides. */
#define GET_REAL_FUNCTION(name) ((typeof(&(name)))dlsym(RTLD_NEXT, #name))

static bool is_tracking(void) {
    return tracked_directory != nullptr && !is_in_crash_point;
}

static bool is_store_file(const char *name) {
    return strncmp(name, "store.", 6) == 0 && strcmp(name, STORE_KEY_NAME) != 0 && strstr(name, "-lock") == nullptr;
}

static struct stat get_status(int fd) {
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0)
        abort();
    return status;
}

static struct file *find_file(ino_t inode) {
    for (size_t i = 0; i < file_count; i++)
        if (files[i]->inode == inode)
            return files[i];
    return nullptr;
}

static struct file *find_or_add_file(const char *name) {
    int fd = open(directory_join_path(tracked_directory, name).text, O_RDONLY | O_CLOEXEC);
    ino_t inode = get_status(fd).st_ino;
    struct file *file = find_file(inode);
    if (file != nullptr) {
        close(fd);
        return file;
    }
    assert_true(file_count < MAX_FILES);
    file = files[file_count++] = calloc(1, sizeof *file);
    file->inode = inode;
    file->fd = fd;
    file->is_log = strstr(name, ".wal") != nullptr;
    return file;
}

/* Updates entries[].current from the tracked directory. */
static void scan_directory(void) {
    for (size_t i = 0; i < entry_count; i++)
        entries[i].current = nullptr;
    DIR *stream = opendir(tracked_directory);
    if (stream == nullptr)
        abort();
    for (const struct dirent *entry; (entry = readdir(stream)) != nullptr;) {
        if (!is_store_file(entry->d_name))
            continue;
        size_t index = 0;
        while (index < entry_count && strcmp(entries[index].name, entry->d_name) != 0)
            index++;
        assert_true(index < MAX_FILES);
        entry_count = MAX(entry_count, index + 1);
        snprintf(entries[index].name, sizeof entries[index].name, "%s", entry->d_name);
        entries[index].current = find_or_add_file(entry->d_name);
    }
    closedir(stream);
}

/* Returns the tracked file that `fd` refers to, or NULL. */
static struct file *get_tracked_file(int fd) {
    if (!is_tracking())
        return nullptr;
    ino_t inode = get_status(fd).st_ino;
    if (find_file(inode) == nullptr)
        scan_directory();
    return find_file(inode);
}

/* Returns the size of `file`, and zero-extends its durable_bytes to cover every sector of that size. */
static size_t measure_file(struct file *file) {
    size_t size = (size_t)get_status(file->fd).st_size, capacity = roundup(size + 1, SECTOR_BYTES);
    assert_true(capacity <= MAX_FILE_BYTES);
    if (capacity > file->capacity) {
        uint8_t *grown = realloc(file->durable_bytes, capacity);
        if (grown == nullptr)
            abort();
        file->durable_bytes = grown;
        memset(file->durable_bytes + file->capacity, 0, capacity - file->capacity);
        file->capacity = capacity;
    }
    return size;
}

static void read_sector(const struct file *file, size_t sector, uint8_t *contents) {
    size_t offset = sector * SECTOR_BYTES;
    assert_true(pread(file->fd, contents + offset, SECTOR_BYTES, (off_t)offset) >= 0);
}

static void mark_dirty(struct file *file, size_t offset, size_t length) {
    assert_true(offset + length <= MAX_FILE_BYTES);
    for (size_t sector = offset / SECTOR_BYTES; sector * SECTOR_BYTES < offset + length; sector++)
        file->is_dirty[sector] = true;
}

/* Makes the dirty sectors of `file` that overlap the `length` bytes at `offset` durable. */
static void flush_range(struct file *file, size_t offset, size_t length) {
    size_t end = MIN(measure_file(file), offset + length);
    for (size_t sector = offset / SECTOR_BYTES; sector * SECTOR_BYTES < end; sector++) {
        if (file->is_dirty[sector])
            read_sector(file, sector, file->durable_bytes);
        file->is_dirty[sector] = false;
    }
    file->durable_size = MAX(file->durable_size, end);
}

static void flush_directory(void) {
    scan_directory();
    for (size_t i = 0; i < entry_count; i++)
        entries[i].durable = entries[i].current;
}

void disk_start_tracking(const char *directory) {
    disk_stop_tracking();
    disk = (struct disk){};
    tracked_directory = directory;
    flush_directory();
    for (size_t i = 0; i < file_count; i++) {
        mark_dirty(files[i], 0, measure_file(files[i]));
        flush_range(files[i], 0, MAX_FILE_BYTES);
    }
}

void disk_stop_tracking(void) {
    while (file_count > 0) {
        struct file *file = files[--file_count];
        close(file->fd);
        free(file->durable_bytes);
        free(file);
    }
    memset(entries, 0, sizeof entries);
    entry_count = 0;
    tracked_directory = nullptr;
    is_in_crash_point = false;
}

void disk_remove_files(const char *directory, const char *prefix) {
    DIR *stream = opendir(directory);
    if (stream == nullptr)
        abort();
    for (const struct dirent *entry; (entry = readdir(stream)) != nullptr;)
        if (strncmp(entry->d_name, prefix, strlen(prefix)) == 0 && strcmp(entry->d_name, STORE_KEY_NAME) != 0)
            unlinkat(AT_FDCWD, directory_join_path(directory, entry->d_name).text, 0);
    closedir(stream);
}

/* Decides whether one unsynced change survives a crash of `kind`. */
static bool is_change_kept(enum image_kind kind, struct prng *prng) {
    return kind == IMAGE_KEPT || (kind == IMAGE_TORN && prng_next_below(prng, 4) != 0);
}

static void write_file_image(struct file *file, const char *path, enum image_kind kind, struct prng *prng) {
    size_t size = measure_file(file);
    if (size > file->durable_size && !is_change_kept(kind, prng))
        size = file->durable_size + (kind == IMAGE_TORN ? prng_next_below(prng, size - file->durable_size) : 0);
    uint8_t *contents = malloc(file->capacity);
    memcpy(contents, file->durable_bytes, file->capacity);
    for (size_t sector = 0; sector * SECTOR_BYTES < size; sector++)
        if (file->is_dirty[sector] && is_change_kept(kind, prng))
            read_sector(file, sector, contents);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    assert_int_equal(write(fd, contents, size), size);
    close(fd);
    free(contents);
}

void disk_write_image(const char *directory, enum image_kind kind, struct prng *prng) {
    disk_remove_files(directory, "store.");
    scan_directory();
    for (size_t i = 0; i < entry_count; i++) {
        struct file *file = is_change_kept(kind, prng) ? entries[i].current : entries[i].durable;
        if (file != nullptr)
            write_file_image(file, directory_join_path(directory, entries[i].name).text, kind, prng);
    }
}

static void run_crash_point(void) {
    if (disk.on_crash_point == nullptr)
        return;
    is_in_crash_point = true;
    disk.on_crash_point();
    is_in_crash_point = false;
}

/* Records `call`, and returns true if it is the one to fail. */
static bool count_call(enum disk_call call) {
    disk.seen_calls |= call;
    return (disk.fault_calls & call) != 0 && disk.fault_countdown > 0 && --disk.fault_countdown == 0;
}

static int fail_call(int error) {
    errno = error;
    return -1;
}

static ssize_t write_at(int fd, const void *bytes, size_t length, off64_t offset) {
    struct file *file = get_tracked_file(fd);
    if (file == nullptr)
        return GET_REAL_FUNCTION(pwrite64)(fd, bytes, length, offset);
    bool is_synchronous = (fcntl(fd, F_GETFL) & O_DSYNC) != 0;
    if (disk.is_full && !is_synchronous)
        return fail_call(ENOSPC);
    if (count_call(file->is_log ? CALL_LOG_WRITE : is_synchronous ? CALL_LMDB_META_WRITE : CALL_LMDB_WRITE)) {
        disk.is_full = disk.fault_kind == FAULT_DISK_FULL;
        length /= 2;
        if (!disk.is_full)
            return fail_call(EIO);
    }
    assert_int_equal(GET_REAL_FUNCTION(pwrite64)(fd, bytes, length, offset), length);
    mark_dirty(file, (size_t)offset, length);
    run_crash_point();
    if (is_synchronous) {
        flush_range(file, (size_t)offset, length);
        run_crash_point();
    }
    return (ssize_t)length;
}

/* liblmdb calls pwrite or pwrite64, depending on how it was built. */
/* The parameters of these overrides are named as in glibc. */
ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset) {
    return write_at(fd, buf, n, offset);
}

#ifndef __USE_FILE_OFFSET64
ssize_t pwrite64(int fd, const void *buf, size_t n, off64_t offset) {
    return write_at(fd, buf, n, offset);
}
#endif

ssize_t writev(int fd, const struct iovec *iovec, int count) {
    if (get_tracked_file(fd) == nullptr)
        return GET_REAL_FUNCTION(writev)(fd, iovec, count);
    size_t length = 0;
    for (int i = 0; i < count; i++)
        length += iovec[i].iov_len;
    uint8_t *bytes = malloc(length + 1), *end = bytes;
    for (int i = 0; i < count; i++)
        end = mempcpy(end, iovec[i].iov_base, iovec[i].iov_len);
    ssize_t written = write_at(fd, bytes, length, lseek(fd, 0, SEEK_CUR));
    free(bytes);
    if (written > 0)
        lseek(fd, written, SEEK_CUR);
    return written;
}

int fdatasync(int fildes) {
    struct file *file = get_tracked_file(fildes);
    if (file == nullptr)
        return 0;
    if (count_call(file->is_log ? CALL_LOG_SYNC : CALL_LMDB_SYNC)) {
        if (disk.fault_kind == FAULT_IO)
            memset(file->is_dirty, 0, sizeof file->is_dirty);
        return fail_call(EIO);
    }
    flush_range(file, 0, MAX_FILE_BYTES);
    run_crash_point();
    return 0;
}

int fsync(int fd) {
    if (!is_tracking() || !S_ISDIR(get_status(fd).st_mode))
        return fdatasync(fd);
    if (count_call(CALL_DIRECTORY_SYNC))
        return fail_call(EIO);
    flush_directory();
    run_crash_point();
    return 0;
}

/* Runs a crash point if `result`, of an unlink or rename of `path`, changed a tracked entry. Returns `result`. */
static int finish_directory_change(const char *path, int result) {
    if (result == 0 && is_tracking() && is_store_file(basename(path))) {
        disk.seen_calls |= CALL_DIRECTORY_CHANGE;
        run_crash_point();
    }
    return result;
}

int unlink(const char *name) {
    return finish_directory_change(name, unlinkat(AT_FDCWD, name, 0));
}

int rename(const char *old, const char *new) {
    return finish_directory_change(old, renameat(AT_FDCWD, old, AT_FDCWD, new));
}

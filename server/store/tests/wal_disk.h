/* A simulated disk for the write-ahead log's tests. It interposes on the write and sync calls of the engine and of
 * liblmdb, and tracks which sectors and directory entries of one directory are durable. No sync reaches the kernel. */
#ifndef THRONG_SERVER_STORE_TESTS_WAL_DISK_H
#define THRONG_SERVER_STORE_TESTS_WAL_DISK_H

#include "common/prng.h"

/* The calls that the disk intercepts, as bits. */
enum disk_call {
    CALL_LOG_WRITE = 1 << 0,
    CALL_LOG_SYNC = 1 << 1,
    CALL_LMDB_WRITE = 1 << 2,
    CALL_LMDB_META_WRITE = 1 << 3, /* through LMDB's O_DSYNC descriptor */
    CALL_LMDB_SYNC = 1 << 4,
    CALL_DIRECTORY_SYNC = 1 << 5,
    CALL_DIRECTORY_CHANGE = 1 << 6, /* unlink or rename, which never fail */
    CALL_ANY = (1 << 7) - 1,
};

enum fault_kind {
    FAULT_IO,        /* one call fails with EIO; a sync also marks its sectors clean without writing them */
    FAULT_DISK_FULL, /* one write is short, and later ones fail with ENOSPC until disk.is_full is cleared */
    FAULT_KILL,      /* one sync fails without effect, which leaves the state of a process killed before that call */
};

/* What a crash does to unsynced sectors, file sizes and directory entries. */
enum image_kind { IMAGE_DROPPED, IMAGE_KEPT, IMAGE_TORN };

/* The test's controls. Zeroed by disk_start_tracking. */
struct disk {
    void (*on_crash_point)(void); /* runs after each successful write, sync or directory change */
    unsigned seen_calls;          /* a mask of enum disk_call */
    enum fault_kind fault_kind;
    unsigned fault_calls;     /* a mask of the calls that decrement fault_countdown */
    unsigned fault_countdown; /* the call that lowers it to 0 fails */
    bool is_full;
};

extern struct disk disk;

/* Tracks the store's files in `directory`, which is borrowed, with their present contents as durable. Only one thread
 * may write files until disk_stop_tracking. Calls made inside disk.on_crash_point are not tracked. */
void disk_start_tracking(const char *directory);

/* Frees the tracked state, if any. */
void disk_stop_tracking(void);

/* Replaces the store's files in `directory`, which is not the tracked one, with what a crash now could leave. */
void disk_write_image(const char *directory, enum image_kind kind, struct prng *prng);

/* Deletes the files in `directory` whose names start with `prefix`, except for the store key. */
void disk_remove_files(const char *directory, const char *prefix);

#endif

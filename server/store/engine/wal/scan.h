/* Ordered scans that merge the row cache's dirty and frozen rows with LMDB's. An LMDB row is *shadowed* if the cache
 * has a dirty or frozen row, or a tombstone, with its key. */
#ifndef THRONG_SERVER_STORE_ENGINE_WAL_SCAN_H
#define THRONG_SERVER_STORE_ENGINE_WAL_SCAN_H

#include "server/store/engine/wal/row_cache.h"

struct key_copy {
    size_t length;
    uint8_t bytes[ROW_MAX_KEY];
};

/* Keys between which every LMDB row is shadowed. Draining a queue leaves a long run of tombstones at its head, and
 * without these each seek to the head would step over all of them again. */
struct shadowed_range {
    enum table_id table;
    struct key_copy first, last;
};

/* The next candidate from each source. */
struct scan_cursor {
    struct cached_row *cached; /* NULL at the end */
    struct row stored;
    int stored_result; /* 0 if `stored` is valid */
    bool returned_cached;
};

/* The caller sets `cache` and `lmdb`, and zeroes the rest. */
struct scanner {
    struct row_cache *cache;
    struct engine *lmdb; /* must be in a transaction during each call */
    struct scan_cursor cursors[TABLE_END];
    size_t range_count, evicted_range_count;
    struct shadowed_range ranges[16];
};

/* Implements engine_ops.seek. Returns EINVAL if `table` is not one of the cache's ordered tables. */
[[nodiscard]] int scanner_seek(struct scanner *scanner, enum table_id table, struct byte_span from, struct row *row);

/* Implements engine_ops.next. */
[[nodiscard]] int scanner_next(struct scanner *scanner, enum table_id table, struct row *row);

/* Must be called whenever an LMDB row may have stopped being shadowed: after a rollback or a thaw. */
static inline void scanner_invalidate_ranges(struct scanner *scanner) {
    scanner->range_count = 0;
}

#endif

/* A counter row holds a number of items and their total size, and exists only while the count is not 0. Its value is
 * the bytes (8), the count (8) and optional metadata. A transaction caches the latest counter of each counter_id, so
 * consecutive updates write the row once. */
#ifndef THRONG_SERVER_STORE_ENGINE_COUNTER_H
#define THRONG_SERVER_STORE_ENGINE_COUNTER_H

#include "server/store/engine/engine.h"

enum { COUNTER_HEADER_BYTES = 16, COUNTER_MAX_KEY = 24, COUNTER_MAX_METADATA = 160 };

/* A write-back cache of one counter row. Starts zeroed. */
struct counter {
    uint64_t bytes, count;
    bool is_dirty; /* set it after changing `metadata` */
    enum table_id table;
    size_t key_length, metadata_length;
    uint8_t key[COUNTER_MAX_KEY], metadata[COUNTER_MAX_METADATA];
};

/* Loads the row `key` of `table` into `counter`, after saving the row that it held. A missing row loads as zeros.
 * Returns a result code, never ROW_MISSING. */
int counter_select(struct counter *counter, struct engine *engine, enum table_id table, struct byte_span key);

/* Writes `counter` to its row if it is dirty, or removes the row if the count is 0. Returns a result code, never
 * ROW_MISSING. */
int counter_save(struct counter *counter, struct engine *engine);

/* Decodes `value` into the bytes, count and metadata of `counter`. Returns false if its length is invalid. */
bool counter_decode(struct counter *counter, struct byte_span value);

/* Counts one more item, of `bytes` bytes. */
void counter_add(struct counter *counter, uint64_t bytes);

/* Counts one item fewer, of `bytes` bytes. Saturates at 0. */
void counter_subtract(struct counter *counter, uint64_t bytes);

#endif

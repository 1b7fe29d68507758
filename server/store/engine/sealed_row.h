/* Rows whose whole value is sealed, with the row's key as associated data. */
#ifndef THRONG_SERVER_STORE_ENGINE_SEALED_ROW_H
#define THRONG_SERVER_STORE_ENGINE_SEALED_ROW_H

#include "server/store/engine/engine.h"

/* Seals `value`, and inserts or replaces the row `key` of `table`. Returns a result code. */
static inline int sealed_row_put(struct engine *engine, enum table_id table, struct byte_span key,
                                 struct byte_span value) {
    uint8_t *sealed;
    int result = row_put(engine, table, key, value.length + SEAL_OVERHEAD, &sealed);
    if (result == 0)
        seal_value(engine->seal, key, value, sealed);
    return result;
}

/* Opens `row` into `value`, and returns its length; 0 if it is corrupt or longer than `capacity`. */
static inline size_t sealed_row_open(const struct engine *engine, struct row row, uint8_t *value, size_t capacity) {
    bool fits = row.value.length > SEAL_OVERHEAD && row.value.length - SEAL_OVERHEAD <= capacity;
    return fits && seal_open(engine->seal, row.key, row.value, value) ? row.value.length - SEAL_OVERHEAD : 0;
}

#endif

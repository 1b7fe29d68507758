#include "server/store/engine/counter.h"

#include "common/bytes.h"

bool counter_decode(struct counter *counter, struct byte_span value) {
    if (value.length < COUNTER_HEADER_BYTES || value.length > COUNTER_HEADER_BYTES + COUNTER_MAX_METADATA)
        return false;
    counter->bytes = load_be64(value.data);
    counter->count = load_be64(value.data + 8);
    counter->metadata_length = value.length - COUNTER_HEADER_BYTES;
    memcpy(counter->metadata, value.data + COUNTER_HEADER_BYTES, counter->metadata_length);
    return true;
}

int counter_save(struct counter *counter, struct engine *engine) {
    if (!counter->is_dirty)
        return 0;
    counter->is_dirty = false;
    struct byte_span key = {counter->key, counter->key_length};
    if (counter->count == 0)
        return ignore_missing(row_remove(engine, counter->table, key));
    uint8_t *buffer;
    int result = row_put(engine, counter->table, key, COUNTER_HEADER_BYTES + counter->metadata_length, &buffer);
    if (result != 0)
        return result;
    store_be64(buffer, counter->bytes);
    store_be64(buffer + 8, counter->count);
    memcpy(buffer + COUNTER_HEADER_BYTES, counter->metadata, counter->metadata_length);
    return 0;
}

int counter_select(struct counter *counter, struct engine *engine, enum table_id table, struct byte_span key) {
    if (counter->table == table && counter->key_length == key.length && memcmp(counter->key, key.data, key.length) == 0)
        return 0;
    int result = counter_save(counter, engine);
    if (result != 0)
        return result;
    counter->table = table;
    counter->key_length = key.length;
    memcpy(counter->key, key.data, key.length);
    counter->bytes = counter->count = counter->metadata_length = 0;
    struct byte_span value;
    result = row_get(engine, table, key, &value);
    return result == 0 && !counter_decode(counter, value) ? RESULT_CORRUPT : ignore_missing(result);
}

void counter_add(struct counter *counter, uint64_t bytes) {
    counter->bytes += bytes;
    counter->count++;
    counter->is_dirty = true;
}

void counter_subtract(struct counter *counter, uint64_t bytes) {
    counter->bytes -= MIN(counter->bytes, bytes);
    counter->count -= counter->count > 0;
    counter->is_dirty = true;
}

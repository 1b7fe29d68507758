#include "server/store/credentials/manifest_replica.h"

#include "common/bytes.h"

enum { ENTRY_BYTES = 16 };

static const struct byte_span row_key = {(const uint8_t *)"manifest", 8};

int manifest_replica_load(struct engine *engine, struct manifest *manifest) {
    struct byte_span row;
    int result = row_get(engine, TABLE_HEADER, row_key, &row);
    for (size_t id = 0; result == 0 && id < MIN(row.length / ENTRY_BYTES, (size_t)MANIFEST_REPLICATED_COUNT); id++) {
        const uint8_t *bytes = row.data + id * ENTRY_BYTES;
        struct manifest_entry entry = {load_be64(bytes), load_be64(bytes + 8)};
        if (manifest_entry_is_newer(entry, manifest->entries[id]))
            manifest->entries[id] = entry;
    }
    return ignore_missing(result);
}

int manifest_replica_save(struct engine *engine, const struct manifest *manifest, bool *is_stale) {
    struct manifest replica = {};
    int result = manifest_replica_load(engine, &replica);
    bool has_changed = false;
    for (size_t id = 0; id < MANIFEST_REPLICATED_COUNT; id++) {
        *is_stale |= manifest_entry_is_newer(replica.entries[id], manifest->entries[id]);
        if (manifest_entry_is_newer(manifest->entries[id], replica.entries[id])) {
            replica.entries[id] = manifest->entries[id];
            has_changed = true;
        }
    }
    if (result != 0 || !has_changed)
        return result;
    uint8_t *bytes;
    result = row_put(engine, TABLE_HEADER, row_key, (size_t)MANIFEST_REPLICATED_COUNT * ENTRY_BYTES, &bytes);
    for (size_t id = 0; result == 0 && id < MANIFEST_REPLICATED_COUNT; id++) {
        store_be64(bytes + id * ENTRY_BYTES, replica.entries[id].reset_us);
        store_be64(bytes + id * ENTRY_BYTES + 8, replica.entries[id].version);
    }
    return result;
}

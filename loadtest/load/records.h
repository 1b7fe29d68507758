/* The key-value records that the store scenarios write, and the generator's view of their versions. */
#ifndef THRONG_LOADTEST_LOAD_RECORDS_H
#define THRONG_LOADTEST_LOAD_RECORDS_H

#include <stdlib.h>

#include "common/bytes.h"
#include "loadtest/report/text.h"

enum {
    RECORDS_KEY_BYTES = 6,
    RECORDS_OVERHEAD_BYTES = 56, /* minimum on-disk overhead per value: key, seal and index entry */
};

/* Record r belongs to owner r / records_per_owner, so each name writes one contiguous range. */
struct record_set {
    uint32_t size, count, records_per_owner;
    uint32_t latest_version;      /* version of the most recent write */
    uint32_t *committed_versions; /* per record, the latest version acknowledged by the relay */
};

/* Plans enough `size`-byte records to fill `store_bytes`, and at least one per owner. The caller frees
 * `committed_versions`. */
static inline struct record_set records_plan(uint64_t store_bytes, uint32_t size, uint32_t owner_count) {
    uint32_t records_per_owner = (uint32_t)howmany(howmany(store_bytes, size + RECORDS_OVERHEAD_BYTES), owner_count);
    return (struct record_set){.size = size,
                               .count = records_per_owner * owner_count,
                               .records_per_owner = records_per_owner,
                               .committed_versions =
                                   exit_if_null(calloc((size_t)records_per_owner * owner_count, sizeof(uint32_t)))};
}

/* Writes the key of `record`. It includes the value size, so that sets with different sizes can share a store. */
static inline void records_encode_key(const struct record_set *records, uint32_t record,
                                      uint8_t key[RECORDS_KEY_BYTES]) {
    store_be16(key, (uint16_t)records->size);
    store_be32(key + 2, record % records->records_per_owner);
}

#endif

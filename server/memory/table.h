/* A slab allocator: dense slots that never move, identified by a 28-bit index. Each slot class has its own size
 * (stride) and its own chunks. A table grows a few pages at a time, allocates its lowest free slot first, and unmaps a
 * chunk when its last slot is freed. A class may allocate in runs of TABLE_RUN_SLOTS consecutive slots: the caller that
 * starts a run chooses which of its other slots to allocate.
 * Only one thread at a time may modify a table; any thread may call table_get_slot for a slot that it knows is
 * allocated. */
#ifndef THRONG_SERVER_MEMORY_TABLE_H
#define THRONG_SERVER_MEMORY_TABLE_H

#include <stdint.h>

#include "server/memory/budget.h"

enum {
    TABLE_INDEX_BITS = 28,
    TABLE_CHUNK_BITS = 15,
    TABLE_CHUNK_SLOTS = 1 << TABLE_CHUNK_BITS,
    TABLE_CLASSES = 18,
    TABLE_RUN_SLOTS = 256,
    TABLE_RUN_HEADER_BYTES = 64, /* per-run metadata for the owner of the run */
};

#define TABLE_INDEX_MASK ((UINT32_C(1) << TABLE_INDEX_BITS) - 1)
#define TABLE_NONE UINT32_MAX

/* TABLE_CHUNK_SLOTS contiguous slots of one class. */
struct table_chunk {
    uint8_t *slots;
    uint8_t *run_headers; /* NULL unless the class allocates in runs */
    struct chunk_usage *usage;
    uint32_t high_water_mark; /* slots below this offset are charged and accessible */
    uint16_t stride;
    uint8_t class_id;
};

struct slot_table {
    struct table_chunk *chunks;
    uint32_t first_index; /* the lowest index that the table owns */
    uint32_t chunk_count, chunk_end, allocated_count;
    uint32_t run_count; /* runs with at least one allocated slot */
    struct {
        uint32_t stride, chunks;
        uint32_t first_nonfull_chunk; /* every lower chunk of this class is full */
    } classes[TABLE_CLASSES];
};

/* Initializes `table` to own the 2^`index_bits` indexes from `first_index`. `strides` gives the slot size in bytes of
 * each of the `class_count` classes. Returns false if allocation fails. */
bool table_init(struct slot_table *table, uint32_t first_index, unsigned index_bits, const size_t *strides,
                size_t class_count);

/* Unmaps all chunks of `table`, which may be all zeros. */
void table_destroy(struct slot_table *table);

/* Allocates a slot of `class_id` and returns its index, or TABLE_NONE if the table is full or allocation at `priority`
 * fails. The slot contains zeros or its previous contents. */
uint32_t table_alloc_slot(struct slot_table *table, unsigned class_id, enum alloc_priority priority);

/* Frees the allocated slot `index`, and may unmap its chunk if that is now empty. */
void table_free_slot(struct slot_table *table, uint32_t index);

/* Starts a new run, allocates the slot at `offset` in it and returns that slot's index, or TABLE_NONE on failure. The
 * run exists until its last slot is freed. Never use table_alloc_slot with the same `class_id`. */
uint32_t table_alloc_run(struct slot_table *table, unsigned class_id, uint32_t offset, enum alloc_priority priority);

/* Allocates slot `index` of an existing run. Returns false if the slot is already allocated. */
bool table_alloc_in_run(struct slot_table *table, uint32_t index);

/* Returns the lowest allocated index that is at least `from`, or TABLE_NONE. */
uint32_t table_find_next(const struct slot_table *table, uint32_t from);

/* Returns the chunk that contains `index`. Requires table_owns_index. */
static inline const struct table_chunk *table_get_chunk(const struct slot_table *table, uint32_t index) {
    return &table->chunks[(index - table->first_index) >> TABLE_CHUNK_BITS];
}

/* Returns the address of the slot with table index `index` in `chunk`. */
static inline void *chunk_get_slot(const struct table_chunk *chunk, uint32_t index) {
    return chunk->slots + (size_t)(index % TABLE_CHUNK_SLOTS) * chunk->stride;
}

/* Returns the address of slot `index`, which must be mapped. */
static inline void *table_get_slot(const struct slot_table *table, uint32_t index) {
    return chunk_get_slot(table_get_chunk(table, index), index);
}

/* Returns the TABLE_RUN_HEADER_BYTES of metadata of the run that contains `index`. */
static inline void *chunk_get_run_header(const struct table_chunk *chunk, uint32_t index) {
    return chunk->run_headers + (size_t)(index % TABLE_CHUNK_SLOTS / TABLE_RUN_SLOTS) * TABLE_RUN_HEADER_BYTES;
}

/* Whether `index`, which may be any number, is valid for table_get_chunk. True for every allocated index of `table`,
 * and false for every index of another table. */
static inline bool table_owns_index(const struct slot_table *table, uint32_t index) {
    return (index - table->first_index) >> TABLE_CHUNK_BITS < table->chunk_end;
}

/* Whether `index`, which may be any number, is valid for table_get_slot. The slot may be free. */
static inline bool table_is_slot_mapped(const struct slot_table *table, uint32_t index) {
    return table_owns_index(table, index) && index % TABLE_CHUNK_SLOTS < table_get_chunk(table, index)->high_water_mark;
}

#endif

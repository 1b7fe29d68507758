#include "server/memory/table.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "common/bytes.h"
#include "common/pages.h"

enum {
    CHUNK_BITMAP_WORDS = TABLE_CHUNK_SLOTS / 64,
    RUN_BITMAP_WORDS = TABLE_RUN_SLOTS / 64,
    RUN_HEADERS_BYTES = TABLE_CHUNK_SLOTS / TABLE_RUN_SLOTS * TABLE_RUN_HEADER_BYTES,
    CHARGE_STEP_BYTES = 64 << 10, /* granularity of budget charges */
    /* Within a span of this many chunks, those of one class share one mapping, so that huge pages can cross chunk
     * boundaries. If the stride is a multiple of 4, the mapping is a whole number of huge pages. */
    SPAN_CHUNKS = 16,
};

/* Allocation state of a mapped chunk. Any run headers follow it in the same allocation. */
struct chunk_usage {
    uint8_t *mapping;
    size_t charged_bytes;
    uint32_t allocated_count;
    uint32_t first_nonfull_word; /* every lower word is full, or belongs to a run that is in use */
    uint32_t run_count;
    bool uses_huge_pages; /* set when the chunk first becomes full */
    uint64_t bitmap[CHUNK_BITMAP_WORDS];
};

static size_t get_chunk_bytes(size_t stride) {
    return stride * TABLE_CHUNK_SLOTS;
}

static size_t get_mapping_bytes(size_t stride) {
    return SPAN_CHUNKS * get_chunk_bytes(stride) + PAGES_HUGE_BYTES;
}

static size_t get_usage_bytes(bool has_runs) {
    return sizeof(struct chunk_usage) + (has_runs ? CACHE_LINE_BYTES + RUN_HEADERS_BYTES : 0);
}

static uint8_t *align_up(uint8_t *address, size_t alignment) {
    return address + -(uintptr_t)address % alignment;
}

bool table_init(struct slot_table *table, uint32_t first_index, unsigned index_bits, const size_t *strides,
                size_t class_count) {
    *table =
        (struct slot_table){.first_index = first_index, .chunk_count = UINT32_C(1) << (index_bits - TABLE_CHUNK_BITS)};
    for (size_t i = 0; i < class_count; i++)
        table->classes[i].stride = (uint32_t)strides[i];
    table->chunks = calloc(table->chunk_count, sizeof *table->chunks);
    return table->chunks != NULL;
}

static uint32_t get_chunk_number(const struct slot_table *table, const struct table_chunk *chunk) {
    return (uint32_t)(chunk - table->chunks);
}

/* Returns the mapping of another chunk of `class_id` in the same span as `chunk`, or NULL. */
static uint8_t *find_span_mapping(const struct slot_table *table, const struct table_chunk *chunk, unsigned class_id) {
    uint32_t first = get_chunk_number(table, chunk) / SPAN_CHUNKS * SPAN_CHUNKS;
    for (uint32_t i = first; i < MIN(first + SPAN_CHUNKS, table->chunk_end); i++)
        if (&table->chunks[i] != chunk && table->chunks[i].usage != NULL && table->chunks[i].class_id == class_id)
            return table->chunks[i].usage->mapping;
    return NULL;
}

/* Maps a span with huge pages disabled, because they would become resident before they were charged. Returns NULL on
 * failure. */
static uint8_t *map_span(size_t stride) {
    uint8_t *mapping = mmap(NULL, get_mapping_bytes(stride), PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    madvise(mapping, get_mapping_bytes(stride), MADV_NOHUGEPAGE);
    return mapping;
}

static bool map_chunk(struct slot_table *table, struct table_chunk *chunk, unsigned class_id, bool has_runs,
                      enum alloc_priority priority) {
    size_t stride = table->classes[class_id].stride;
    struct chunk_usage *usage = budget_alloc(get_usage_bytes(has_runs), priority);
    if (usage == NULL)
        return false;
    uint8_t *mapping = find_span_mapping(table, chunk, class_id);
    if (mapping == NULL && (mapping = map_span(stride)) == NULL) {
        budget_free(usage, get_usage_bytes(has_runs));
        return false;
    }
    table->classes[class_id].chunks++;
    *usage = (struct chunk_usage){.mapping = mapping};
    *chunk = (struct table_chunk){.slots = align_up(mapping, PAGES_HUGE_BYTES) +
                                           get_chunk_number(table, chunk) % SPAN_CHUNKS * get_chunk_bytes(stride),
                                  .run_headers = has_runs ? align_up((uint8_t *)(usage + 1), CACHE_LINE_BYTES) : NULL,
                                  .usage = usage,
                                  .stride = (uint16_t)stride,
                                  .class_id = (uint8_t)class_id};
    table->chunk_end = MAX(table->chunk_end, get_chunk_number(table, chunk) + 1);
    return true;
}

static void unmap_chunk(struct slot_table *table, struct table_chunk *chunk) {
    table->classes[chunk->class_id].chunks--;
    if (find_span_mapping(table, chunk, chunk->class_id) == NULL) {
        munmap(chunk->usage->mapping, get_mapping_bytes(chunk->stride));
    } else {
        madvise(chunk->slots, get_chunk_bytes(chunk->stride), MADV_NOHUGEPAGE);
        madvise(chunk->slots, get_chunk_bytes(chunk->stride), MADV_DONTNEED);
    }
    budget_release(chunk->usage->charged_bytes);
    budget_free(chunk->usage, get_usage_bytes(chunk->run_headers != NULL));
    *chunk = (struct table_chunk){0};
}

/* Enables huge pages for a full `chunk`, whose pages are all resident anyway. The kernel skips any huge page that
 * overlaps a chunk for which they are still disabled. */
static void use_huge_pages(struct table_chunk *chunk) {
    if (chunk->usage->uses_huge_pages)
        return;
    chunk->usage->uses_huge_pages = true;
    madvise(chunk->slots, get_chunk_bytes(chunk->stride), MADV_HUGEPAGE);
    uint8_t *end = chunk->slots + get_chunk_bytes(chunk->stride);
    for (uint8_t *page = chunk->slots - (uintptr_t)chunk->slots % PAGES_HUGE_BYTES; page < end;
         page += PAGES_HUGE_BYTES)
        madvise(page, PAGES_HUGE_BYTES, MADV_COLLAPSE);
}

void table_destroy(struct slot_table *table) {
    for (uint32_t i = 0; i < table->chunk_end; i++)
        if (table->chunks[i].usage != NULL)
            unmap_chunk(table, &table->chunks[i]);
    free(table->chunks);
}

static bool is_chunk_full(const struct table_chunk *chunk) {
    return chunk->usage->allocated_count == TABLE_CHUNK_SLOTS ||
           chunk->usage->run_count == TABLE_CHUNK_SLOTS / TABLE_RUN_SLOTS;
}

/* Returns the lowest chunk of `class_id` that is not full, mapping a new one if necessary. Returns NULL on failure. */
static struct table_chunk *find_or_map_chunk(struct slot_table *table, unsigned class_id, bool has_runs,
                                             enum alloc_priority priority) {
    for (uint32_t *chunk_number = &table->classes[class_id].first_nonfull_chunk; *chunk_number < table->chunk_end;
         ++*chunk_number) {
        struct table_chunk *chunk = &table->chunks[*chunk_number];
        if (chunk->usage != NULL && chunk->class_id == class_id && !is_chunk_full(chunk))
            return chunk;
    }
    for (uint32_t i = 0; i < table->chunk_count; i++)
        if (table->chunks[i].usage == NULL) {
            table->classes[class_id].first_nonfull_chunk = i;
            return map_chunk(table, &table->chunks[i], class_id, has_runs, priority) ? &table->chunks[i] : NULL;
        }
    return NULL;
}

/* Charges the budget for the slots of `chunk` below `end` and raises its high-water mark. Returns false if the budget
 * rejects the charge. */
static bool raise_high_water_mark(struct table_chunk *chunk, uint32_t end, enum alloc_priority priority) {
    struct chunk_usage *usage = chunk->usage;
    size_t required_bytes =
        MIN(roundup((size_t)end * chunk->stride, (size_t)CHARGE_STEP_BYTES), get_chunk_bytes(chunk->stride));
    if (required_bytes > usage->charged_bytes && !budget_reserve(required_bytes - usage->charged_bytes, priority))
        return false;
    usage->charged_bytes = MAX(usage->charged_bytes, required_bytes);
    chunk->high_water_mark = MAX(chunk->high_water_mark, end);
    return true;
}

/* Marks offset `slot` of `chunk` as allocated and returns its table index. */
static uint32_t mark_allocated(struct slot_table *table, struct table_chunk *chunk, uint32_t slot) {
    chunk->usage->bitmap[slot / 64] |= UINT64_C(1) << slot % 64;
    chunk->usage->allocated_count++;
    table->allocated_count++;
    if (is_chunk_full(chunk))
        use_huge_pages(chunk);
    return table->first_index + (get_chunk_number(table, chunk) << TABLE_CHUNK_BITS) + slot;
}

uint32_t table_alloc_slot(struct slot_table *table, unsigned class_id, enum alloc_priority priority) {
    struct table_chunk *chunk = find_or_map_chunk(table, class_id, false, priority);
    if (chunk == NULL)
        return TABLE_NONE;
    struct chunk_usage *usage = chunk->usage;
    while (usage->bitmap[usage->first_nonfull_word] == UINT64_MAX)
        usage->first_nonfull_word++;
    uint32_t slot =
        usage->first_nonfull_word * 64 + (uint32_t)__builtin_ctzll(~usage->bitmap[usage->first_nonfull_word]);
    return raise_high_water_mark(chunk, slot + 1, priority) ? mark_allocated(table, chunk, slot) : TABLE_NONE;
}

static bool is_run_free(const struct chunk_usage *usage, uint32_t first_word) {
    uint64_t bits = 0;
    for (uint32_t word = first_word; word < first_word + RUN_BITMAP_WORDS; word++)
        bits |= usage->bitmap[word];
    return bits == 0;
}

uint32_t table_alloc_run(struct slot_table *table, unsigned class_id, uint32_t offset, enum alloc_priority priority) {
    struct table_chunk *chunk = find_or_map_chunk(table, class_id, true, priority);
    if (chunk == NULL)
        return TABLE_NONE;
    struct chunk_usage *usage = chunk->usage;
    while (!is_run_free(usage, usage->first_nonfull_word))
        usage->first_nonfull_word += RUN_BITMAP_WORDS;
    if (!raise_high_water_mark(chunk, usage->first_nonfull_word * 64 + TABLE_RUN_SLOTS, priority))
        return TABLE_NONE;
    usage->run_count++;
    table->run_count++;
    return mark_allocated(table, chunk, usage->first_nonfull_word * 64 + offset);
}

bool table_alloc_in_run(struct slot_table *table, uint32_t index) {
    struct table_chunk *chunk = &table->chunks[(index - table->first_index) >> TABLE_CHUNK_BITS];
    uint32_t slot = index % TABLE_CHUNK_SLOTS;
    if (chunk->usage->bitmap[slot / 64] >> slot % 64 & 1)
        return false;
    mark_allocated(table, chunk, slot);
    return true;
}

void table_free_slot(struct slot_table *table, uint32_t index) {
    uint32_t chunk_number = (index - table->first_index) >> TABLE_CHUNK_BITS, slot = index % TABLE_CHUNK_SLOTS;
    struct table_chunk *chunk = &table->chunks[chunk_number];
    struct chunk_usage *usage = chunk->usage;
    uint32_t word = slot / 64;
    usage->bitmap[word] &= ~(UINT64_C(1) << slot % 64);
    if (chunk->run_headers != NULL) {
        word -= word % RUN_BITMAP_WORDS;
        bool is_run_empty = is_run_free(usage, word);
        usage->run_count -= is_run_empty;
        table->run_count -= is_run_empty;
    }
    usage->first_nonfull_word = MIN(usage->first_nonfull_word, word);
    table->classes[chunk->class_id].first_nonfull_chunk =
        MIN(table->classes[chunk->class_id].first_nonfull_chunk, chunk_number);
    table->allocated_count--;
    /* A class keeps one small empty chunk, so that a single client that reconnects repeatedly causes no mmap calls. */
    if (--usage->allocated_count == 0 &&
        (table->classes[chunk->class_id].chunks > 1 || usage->charged_bytes > CHARGE_STEP_BYTES))
        unmap_chunk(table, chunk);
}

uint32_t table_find_next(const struct slot_table *table, uint32_t from) {
    uint32_t offset = MAX(from, table->first_index) - table->first_index;
    while (offset >> TABLE_CHUNK_BITS < table->chunk_end) {
        const struct table_chunk *chunk = &table->chunks[offset >> TABLE_CHUNK_BITS];
        if (offset % TABLE_CHUNK_SLOTS >= chunk->high_water_mark) {
            offset = (offset | (TABLE_CHUNK_SLOTS - 1)) + 1;
            continue;
        }
        uint64_t remaining_bits = chunk->usage->bitmap[offset % TABLE_CHUNK_SLOTS / 64] >> offset % 64;
        if (remaining_bits != 0)
            return table->first_index + offset + (uint32_t)__builtin_ctzll(remaining_bits);
        offset = (offset | 63) + 1;
    }
    return TABLE_NONE;
}

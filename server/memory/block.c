#include "server/memory/block.h"

#include "common/bytes.h"

/* Returns the byte limit of one free list. Free blocks count as used, so in a small budget too many would cause
 * rejected messages and disconnected links. */
static size_t get_max_free_list_bytes(void) {
    return MIN(budget_get_limit() / 128, (size_t)4 << 20);
}

static size_t get_size_class(size_t bytes) {
    return (size_t)(bytes > BLOCK_TINY_BYTES) + (bytes > BLOCK_SMALL_BYTES);
}

struct block *buffer_pool_acquire(struct buffer_pool *pool, size_t bytes, enum alloc_priority priority) {
    static const uint32_t capacities[BLOCK_SIZE_CLASSES] = {BLOCK_TINY_BYTES, BLOCK_SMALL_BYTES, BLOCK_LARGE_BYTES};
    uint32_t capacity = capacities[get_size_class(bytes)];
    struct free_list *free_list = &pool->free_lists[get_size_class(bytes)];
    struct block *block = free_list->blocks;
    if (block == NULL) {
        block = budget_alloc(sizeof *block + capacity, priority);
    } else if (priority != ALLOC_ESSENTIAL && !budget_has_headroom(priority)) {
        return NULL; /* otherwise backlogs would drain the free blocks that other links need */
    } else {
        free_list->blocks = block->next;
        free_list->count--;
        free_list->low_water_mark = MIN(free_list->low_water_mark, free_list->count);
    }
    if (block != NULL)
        *block = (struct block){.capacity = capacity};
    return block;
}

void buffer_pool_release(struct buffer_pool *pool, struct block *block) {
    struct free_list *free_list = &pool->free_lists[get_size_class(block->capacity)];
    if (free_list->count * block->capacity >= get_max_free_list_bytes() || !budget_has_headroom(ALLOC_BACKLOG)) {
        budget_free(block, sizeof *block + block->capacity);
        return;
    }
    block->next = free_list->blocks;
    free_list->blocks = block;
    free_list->count++;
}

void buffer_pool_trim(struct buffer_pool *pool) {
    for (size_t i = 0; i < COUNT_OF(pool->free_lists); i++) {
        struct free_list *free_list = &pool->free_lists[i];
        for (; free_list->low_water_mark > 0; free_list->low_water_mark--, free_list->count--) {
            struct block *block = free_list->blocks;
            free_list->blocks = block->next;
            budget_free(block, sizeof *block + block->capacity);
        }
        free_list->low_water_mark = free_list->count;
    }
}

bool block_queue_grow(struct block_queue *queue, struct buffer_pool *pool, size_t bytes, enum alloc_priority priority) {
    struct block *block = buffer_pool_acquire(
        pool, queue->tail == NULL ? bytes : MAX(bytes, queue->tail->capacity + (size_t)1), priority);
    if (block == NULL)
        return false;
    *(queue->tail == NULL ? &queue->head : &queue->tail->next) = block;
    queue->tail = block;
    return true;
}

void block_queue_consume(struct block_queue *queue, struct buffer_pool *pool, size_t bytes) {
    queue->bytes -= bytes;
    for (struct block *block; (block = queue->head) != NULL;) {
        if (bytes < block->end - block->start) {
            block->start += (uint32_t)bytes;
            return;
        }
        bytes -= block->end - block->start;
        queue->head = block->next;
        buffer_pool_release(pool, block);
    }
    queue->tail = NULL;
}

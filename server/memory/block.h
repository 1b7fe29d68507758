/* Pooled buffers (blocks), and byte queues built from them. Links and worker queues hold a block only while it contains
 * data. */
#ifndef THRONG_SERVER_MEMORY_BLOCK_H
#define THRONG_SERVER_MEMORY_BLOCK_H

#include <stdalign.h>
#include <stdint.h>

#include "server/memory/budget.h"

/* Size classes. A tiny block fits a small message, so a loop iteration that writes to thousands of links uses little
 * memory. A large block fits any frame. */
enum { BLOCK_TINY_BYTES = 208, BLOCK_SMALL_BYTES = 2000, BLOCK_LARGE_BYTES = 66 << 10, BLOCK_SIZE_CLASSES = 3 };

/* A buffer whose unread data is bytes[start] to bytes[end - 1]. */
struct block {
    struct block *next;
    uint32_t capacity, start, end;
    uint8_t source_worker; /* worker queue: the worker that filled the block */
    uint8_t target_worker; /* worker queue: the destination worker */
    bool is_returned;      /* worker queue: sent back to its source, with rejections marked */
    uint64_t read_ns;      /* worker queue: when its first message was read; partial frame: when it last grew */
    alignas(16) uint8_t bytes[];
};

/* A free list of blocks for each size class. Not thread-safe. Zero-initialize before use. */
struct buffer_pool {
    struct free_list {
        struct block *blocks;
        size_t count;
        size_t low_water_mark; /* minimum of `count` since the last trim */
    } free_lists[BLOCK_SIZE_CLASSES];
};

/* Returns an empty block with capacity for `bytes` (at most BLOCK_LARGE_BYTES), or NULL if allocation at `priority`
 * fails. The block may be released to any worker's pool. */
struct block *buffer_pool_acquire(struct buffer_pool *pool, size_t bytes, enum alloc_priority priority);

/* Puts `block` on a free list of `pool`, or frees it if that list is full or memory is low. */
void buffer_pool_release(struct buffer_pool *pool, struct block *block);

/* Frees the blocks that have been idle since the previous call, so two consecutive calls empty `pool`. */
void buffer_pool_trim(struct buffer_pool *pool);

/* A FIFO byte queue stored in a linked list of blocks. Zero-initialize before use. */
struct block_queue {
    struct block *head, *tail;
    size_t bytes;
};

/* Appends an empty block with capacity for `bytes`, of a larger size class than the tail if one exists. Returns false
 * if allocation fails. */
bool block_queue_grow(struct block_queue *queue, struct buffer_pool *pool, size_t bytes, enum alloc_priority priority);

/* Whether the tail block has `bytes` of free space. */
static inline bool block_queue_has_space(const struct block_queue *queue, size_t bytes) {
    return queue->tail != NULL && queue->tail->capacity - queue->tail->end >= bytes;
}

/* Extends the tail block by `bytes` and returns that region for the caller to fill. Requires block_queue_has_space. */
static inline uint8_t *block_queue_append(struct block_queue *queue, size_t bytes) {
    uint8_t *destination = queue->tail->bytes + queue->tail->end;
    queue->tail->end += (uint32_t)bytes;
    queue->bytes += bytes;
    return destination;
}

/* Appends `bytes` contiguous bytes, growing `queue` if necessary, and returns them for the caller to fill. Returns NULL
 * if allocation fails. */
static inline uint8_t *block_queue_reserve(struct block_queue *queue, struct buffer_pool *pool, size_t bytes,
                                           enum alloc_priority priority) {
    return block_queue_has_space(queue, bytes) || block_queue_grow(queue, pool, bytes, priority)
               ? block_queue_append(queue, bytes)
               : NULL;
}

/* Discards the first `bytes` bytes of `queue` and releases emptied blocks to `pool`. */
void block_queue_consume(struct block_queue *queue, struct buffer_pool *pool, size_t bytes);

#endif

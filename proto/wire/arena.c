#include "proto/wire/arena.h"

#include <sodium.h>
#include <sys/param.h>

static void *arena_alloc(void *opaque, size_t size) {
    struct arena *arena = opaque;
    if (size > ARENA_BYTES - arena->used)
        return NULL;
    void *allocation = arena->bytes + arena->used;
    arena->used += roundup(size, alignof(max_align_t));
    return allocation;
}

static void arena_free_noop(void *opaque, void *pointer) {
    (void)opaque;
    (void)pointer;
}

void *arena_unpack(struct arena *arena, const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t length) {
    ProtobufCAllocator allocator = {arena_alloc, arena_free_noop, arena};
    arena->used = 0;
    return protobuf_c_message_unpack(type, &allocator, length, bytes);
}

void arena_wipe(struct arena *arena) {
    sodium_memzero(arena->bytes, arena->used);
    arena->used = 0;
}

/* A fixed-size allocator for unpacking protobuf, so that peer input never drives malloc and unpacked keys can be
 * wiped. */
#ifndef THRONG_PROTO_WIRE_ARENA_H
#define THRONG_PROTO_WIRE_ARENA_H

#include <protobuf-c/protobuf-c.h>
#include <stdalign.h>
#include <stddef.h>
#include <stdint.h>

enum { ARENA_BYTES = 48 * 1024 }; /* fits a full Grants message, with headroom for fields added by later versions */

struct arena {
    size_t used;
    alignas(max_align_t) uint8_t bytes[ARENA_BYTES];
};

/* Unpacks a `type` message into `arena`, which needs no initialization. Returns NULL if it is malformed or too large.
 * If `bytes` may contain a key, call arena_wipe afterwards, even on failure. */
void *arena_unpack(struct arena *arena, const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t length);

/* Zeroes the used part of `arena`, invalidating the unpacked message. */
void arena_wipe(struct arena *arena);

/* Returns a protobuf bytes field that borrows `bytes`, for packing. */
static inline ProtobufCBinaryData make_bytes_field(const void *bytes, size_t length) {
    return (ProtobufCBinaryData){length, (uint8_t *)bytes};
}

#endif

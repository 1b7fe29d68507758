/* Client and group names, and their wire hashes. */
#ifndef THRONG_PROTO_WIRE_NAME_H
#define THRONG_PROTO_WIRE_NAME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

enum { NAME_MAX_LENGTH = 63, NAME_BYTES = NAME_MAX_LENGTH + 1 };

#define NAME_DEFAULT_GROUP "default"

/* Validates user-entered `text` and writes it to `name` in lower case. */
bool name_parse(const char *text, size_t length, char name[NAME_BYTES], struct error *error);

/* Validates a name from the wire, which must already be lower case, and copies it to `name` with a NUL. */
bool name_from_wire(const uint8_t *bytes, size_t length, char name[NAME_BYTES]);

/* Returns the wire identifier of `name` in `group`: the first 8 bytes of a BLAKE2b hash, read as big-endian. */
uint64_t name_hash(const char *group, const char *name);

#endif

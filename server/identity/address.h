/* The destination of a message: a port of a name, within a group. */
#ifndef THRONG_SERVER_IDENTITY_ADDRESS_H
#define THRONG_SERVER_IDENTITY_ADDRESS_H

#include "proto/wire/frame.h"

struct full_address {
    uint64_t group, name; /* hashes */
    uint32_t port;
};

/* Returns the address in `group` whose name and port are in the message prefix at the start of `plaintext`. */
static inline struct full_address address_parse(uint64_t group, const uint8_t *plaintext) {
    return (struct full_address){group, load_be64(plaintext + MESSAGE_NAME_OFFSET),
                                 load_be32(plaintext + MESSAGE_PORT_OFFSET)};
}

static inline bool address_equal(struct full_address a, struct full_address b) {
    return a.name == b.name && a.port == b.port && a.group == b.group;
}

#endif

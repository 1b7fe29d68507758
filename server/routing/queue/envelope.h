/* Envelopes: the messages between threads. A block stores envelopes contiguously. */
#ifndef THRONG_SERVER_ROUTING_QUEUE_ENVELOPE_H
#define THRONG_SERVER_ROUTING_QUEUE_ENVELOPE_H

#include <assert.h>

#include "proto/wire/name.h"
#include "server/identity/address.h"
#include "server/memory/block.h"

/* An envelope that carries a record to a client uses the record's frame kind (FRAME_FIRST_SEALED or higher), and its
 * body is the plaintext. This enum lists the control kinds, whose address is that of the local session. */
enum envelope_kind {
    /* To a worker, for the session `receiver`. */
    ENVELOPE_EVICT,          /* no body */
    ENVELOPE_NOTICE,         /* a struct notice_body */
    ENVELOPE_WHOIS_RESPONSE, /* a struct whois_body */
    ENVELOPE_STORE_RESPONSE, /* see store/packed.h */
    /* To the cluster thread, from the session `sender`. */
    ENVELOPE_CLAIM,         /* a struct remote_claim */
    ENVELOPE_WHOIS,         /* a struct whois_body, without a name */
    ENVELOPE_STORE_REQUEST, /* see store/packed.h */
    /* To a worker or the cluster thread; addresses no session. */
    ENVELOPE_PUBLICATION, /* a PUBLICATION's plaintext and flags; the address is the publisher's */
    ENVELOPE_KIND_COUNT
};
static_assert((int)ENVELOPE_KIND_COUNT <= (int)FRAME_FIRST_SEALED, "envelope kinds must not overlap record kinds");

/* An envelope's header and body. A block that contains rejected messages is returned in place to its source thread, so
 * reporting the rejections needs no allocation. */
struct envelope {
    uint64_t group, name;
    uint32_t port;
    uint32_t receiver; /* session index, or TABLE_NONE */
    union {
        uint32_t sender;     /* session index, or TABLE_NONE */
        uint32_t peering_id; /* for a record from another node: the peering that it arrived on */
    };
    uint16_t length;
    uint8_t kind;
    uint8_t flags; /* the record's flags; in a returned block, the enum notice */
    alignas(16) uint8_t body[];
};

/* The notice for the rejected message `id` that was addressed to `destination`. */
struct notice_body {
    struct full_address destination;
    uint32_t id;
    uint8_t notice;
};

/* A name hash and, in a response, its text ("" if unknown). */
struct whois_body {
    uint64_t hash;
    char name[NAME_BYTES];
};

static inline struct full_address envelope_get_address(const struct envelope *envelope) {
    return (struct full_address){envelope->group, envelope->name, envelope->port};
}

/* Returns the bytes that an envelope with a body of `length` bytes occupies in a block. */
static inline size_t envelope_get_size(size_t length) {
    return sizeof(struct envelope) + roundup(length, 16UL);
}

/* Returns the envelope at `*offset` and advances `*offset`. Returns NULL at the end of `block`. */
static inline struct envelope *envelope_read_next(struct block *block, size_t *offset) {
    if (*offset == block->end)
        return NULL;
    struct envelope *envelope = (struct envelope *)(void *)(block->bytes + *offset);
    *offset += envelope_get_size(envelope->length);
    return envelope;
}

#endif

/* The set of keys that seal tickets: their expiry, and the merging of two nodes' sets. No I/O, clock reads or locking.
 *
 * A chain is a hash ratchet with one key per day: each key is derived from the previous day's by a one-way function. A
 * chain stores only the oldest key that an unexpired ticket may need.
 *
 * A chain may seal tickets on the day of its creation and the next day, and is erased once those tickets have expired.
 * So a stolen copy of the keys is useless after TICKET_DAYS + 1 days. A node generates a random chain, without
 * coordination, whenever it has none that may seal tomorrow. Connected nodes accept each other's chains and converge on
 * the same sealing chain. A rotation restarts from one new chain and supersedes every earlier set. */
#ifndef THRONG_SERVER_IDENTITY_TICKET_KEYS_H
#define THRONG_SERVER_IDENTITY_TICKET_KEYS_H

#include "proto/identity/keyfile.h"

enum {
    TICKET_DAYS = 7, /* a ticket is valid on the UTC day of its issue and the next six days */
    TICKET_MAX_CHAINS = 32,
    TICKET_CHAIN_BYTES = 12 + KEY_BYTES,
    TICKET_KEYS_MAX_BYTES = 8 + TICKET_MAX_CHAINS * TICKET_CHAIN_BYTES,
};

struct ticket_chain {
    uint32_t id, created_s;
    uint16_t first_day; /* the day of `key`, in days since 1970 */
    uint16_t last_day;  /* the last day on which it may seal. Release 0.2 stores 0 for the sealing chain */
    uint8_t key[KEY_BYTES];
};

/* Zero-initialize it. Contains secrets: the owner must wipe it. */
struct ticket_keys {
    uint64_t rotation_us; /* 0 until the first rotation */
    size_t count;
    struct ticket_chain chains[TICKET_MAX_CHAINS]; /* chains[0] seals new tickets */
};

/* Converts the wall-clock time `now_us` to days since 1970, in UTC. */
static inline uint16_t ticket_get_day(uint64_t now_us) {
    return (uint16_t)(now_us / 1000000 / 86400);
}

/* Erases keys that no unexpired ticket needs, and generates a chain if none may seal tomorrow. Returns whether `keys`
 * changed. */
bool ticket_keys_advance(struct ticket_keys *keys, uint64_t now_us);

/* Merges `other` into `keys`, and then advances `keys` like ticket_keys_advance. If their `rotation_us` differ, only
 * the chains of the later rotation are kept. Returns whether `keys` changed. */
bool ticket_keys_merge(struct ticket_keys *keys, const struct ticket_keys *other, uint64_t now_us);

/* Replaces all chains with one new chain. `rotation_us` increases even if `now_us` is behind it. */
void ticket_keys_rotate(struct ticket_keys *keys, uint64_t now_us);

/* Ratchets `chain`, which is usually a copy, forward to `day`. Does nothing if `day` is not after its `first_day`. */
void ticket_chain_advance(struct ticket_chain *chain, uint16_t day);

/* Serializes `keys` into `bytes`, for other nodes and for ticket.keys. Returns the length. */
size_t ticket_keys_pack(const struct ticket_keys *keys, uint8_t bytes[TICKET_KEYS_MAX_BYTES]);

/* Parses the output of ticket_keys_pack into `keys`. Returns false, leaving `keys` unchanged, if it is malformed. */
bool ticket_keys_unpack(const uint8_t *bytes, size_t length, struct ticket_keys *keys);

#endif

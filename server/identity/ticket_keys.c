#include "server/identity/ticket_keys.h"

#include <sodium.h>

#include "common/bytes.h"

void ticket_chain_advance(struct ticket_chain *chain, uint16_t day) {
    static const uint8_t label[] = "throng ticket day";
    uint8_t next[KEY_BYTES];
    for (; chain->first_day < day; chain->first_day++) {
        crypto_generichash(next, sizeof next, label, sizeof label, chain->key, KEY_BYTES);
        memcpy(chain->key, next, sizeof next);
    }
    sodium_memzero(next, sizeof next);
}

/* Orders chains by `last_day`, latest first, then by creation time and id. */
static bool sorts_before(const struct ticket_chain *a, const struct ticket_chain *b) {
    if (a->last_day != b->last_day)
        return a->last_day > b->last_day;
    return a->created_s != b->created_s ? a->created_s < b->created_s : a->id < b->id;
}

/* Returns whether `chain` must be kept: its tickets may be unexpired, and it does not start in the future. A future
 * chain was advanced by an incorrect clock and could not ratchet until that date. One day of tolerance allows for clock
 * skew between nodes at midnight. */
static bool is_needed(const struct ticket_chain *chain, uint16_t today) {
    return chain->first_day <= today + 1 && today < chain->last_day + TICKET_DAYS;
}

static void remove_chain(struct ticket_keys *keys, size_t index) {
    keys->count--;
    memmove(&keys->chains[index], &keys->chains[index + 1], (keys->count - index) * sizeof *keys->chains);
    sodium_memzero(&keys->chains[keys->count], sizeof *keys->chains);
}

/* Inserts `chain` in sorted order. If the set is full, drops the last chain that has the same `last_day` as its
 * predecessor (it was generated concurrently, and sealed few tickets), or else the last chain. */
static void insert_chain(struct ticket_keys *keys, const struct ticket_chain *chain) {
    struct ticket_chain sorted[TICKET_MAX_CHAINS + 1];
    size_t index = 0, count = keys->count + 1;
    while (index < keys->count && sorts_before(&keys->chains[index], chain))
        index++;
    memcpy(sorted, keys->chains, index * sizeof *chain);
    sorted[index] = *chain;
    memcpy(&sorted[index + 1], &keys->chains[index], (keys->count - index) * sizeof *chain);
    size_t dropped_index = TICKET_MAX_CHAINS;
    for (size_t i = 1; count > TICKET_MAX_CHAINS && i < count; i++)
        if (sorted[i].last_day == sorted[i - 1].last_day)
            dropped_index = i;
    keys->count = 0;
    for (size_t i = 0; i < count; i++)
        if (i != dropped_index)
            keys->chains[keys->count++] = sorted[i];
    sodium_memzero(sorted, sizeof sorted);
}

/* Adds `chain` if is_needed accepts it. If `keys` already has its id, keeps the copy with the later `last_day`. */
static void merge_chain(struct ticket_keys *keys, const struct ticket_chain *chain, uint16_t today) {
    size_t index = 0;
    while (index < keys->count && keys->chains[index].id != chain->id)
        index++;
    if (!is_needed(chain, today) || (index < keys->count && keys->chains[index].last_day >= chain->last_day))
        return;
    if (index < keys->count)
        remove_chain(keys, index);
    insert_chain(keys, chain);
}

static void merge_chains(struct ticket_keys *keys, const struct ticket_keys *from, uint16_t today) {
    for (size_t i = 0; i < from->count; i++) {
        struct ticket_chain chain = from->chains[i];
        /* Release 0.2 advanced first_day daily, which bounds the last day on which such a chain was in use. */
        if (chain.last_day == 0)
            chain.last_day = (uint16_t)MIN(MAX(today, chain.first_day), chain.first_day + TICKET_DAYS - 1);
        merge_chain(keys, &chain, today);
        sodium_memzero(&chain, sizeof chain);
    }
}

static void generate_chain(struct ticket_keys *keys, uint16_t today, uint64_t now_us) {
    struct ticket_chain chain = {.id = randombytes_random(),
                                 .created_s = (uint32_t)(now_us / 1000000),
                                 .first_day = today,
                                 .last_day = (uint16_t)(today + 1)};
    randombytes_buf(chain.key, KEY_BYTES);
    insert_chain(keys, &chain);
    sodium_memzero(&chain, sizeof chain);
}

bool ticket_keys_merge(struct ticket_keys *keys, const struct ticket_keys *other, uint64_t now_us) {
    uint16_t today = MAX(ticket_get_day(now_us), (uint16_t)TICKET_DAYS);
    struct ticket_keys next = {.rotation_us = MAX(keys->rotation_us, other->rotation_us)};
    if (keys->rotation_us == next.rotation_us)
        merge_chains(&next, keys, today);
    if (other->rotation_us == next.rotation_us)
        merge_chains(&next, other, today);
    if (next.count == 0 || next.chains[0].last_day <= today)
        generate_chain(&next, today, now_us);
    for (size_t i = 0; i < next.count; i++)
        ticket_chain_advance(&next.chains[i], (uint16_t)(today - (TICKET_DAYS - 1)));
    bool changed = memcmp(keys, &next, sizeof next) != 0;
    *keys = next;
    sodium_memzero(&next, sizeof next);
    return changed;
}

bool ticket_keys_advance(struct ticket_keys *keys, uint64_t now_us) {
    static const struct ticket_keys empty;
    return ticket_keys_merge(keys, &empty, now_us);
}

void ticket_keys_rotate(struct ticket_keys *keys, uint64_t now_us) {
    ticket_keys_merge(keys, &(struct ticket_keys){.rotation_us = MAX(now_us, keys->rotation_us + 1)}, now_us);
}

size_t ticket_keys_pack(const struct ticket_keys *keys, uint8_t bytes[TICKET_KEYS_MAX_BYTES]) {
    uint8_t *cursor = bytes + 8;
    store_be64(bytes, keys->rotation_us);
    for (const struct ticket_chain *chain = keys->chains; chain < keys->chains + keys->count; chain++) {
        store_be32(cursor, chain->id);
        store_be32(cursor + 4, chain->created_s);
        store_be16(cursor + 8, chain->first_day);
        store_be16(cursor + 10, chain->last_day);
        cursor = mempcpy(cursor + 12, chain->key, KEY_BYTES);
    }
    return (size_t)(cursor - bytes);
}

bool ticket_keys_unpack(const uint8_t *bytes, size_t length, struct ticket_keys *keys) {
    if (length < 8 || length > TICKET_KEYS_MAX_BYTES || (length - 8) % TICKET_CHAIN_BYTES != 0 ||
        load_be64(bytes) > INT64_MAX)
        return false;
    *keys = (struct ticket_keys){.rotation_us = load_be64(bytes)};
    for (const uint8_t *cursor = bytes + 8; cursor < bytes + length; cursor += TICKET_CHAIN_BYTES) {
        struct ticket_chain *chain = &keys->chains[keys->count++];
        *chain = (struct ticket_chain){
            load_be32(cursor), load_be32(cursor + 4), load_be16(cursor + 8), load_be16(cursor + 10), {0}};
        memcpy(chain->key, cursor + 12, KEY_BYTES);
    }
    return true;
}

/* A key group is the set of sessions that share one key under scheme-s, or one master key under scheme0. The paper and
 * the settings call it a cluster. These functions are thread-safe, with or without the registry lock. */
#ifndef THRONG_SERVER_IDENTITY_KEY_GROUPS_H
#define THRONG_SERVER_IDENTITY_KEY_GROUPS_H

#include <assert.h>
#include <pthread.h>

#include "crypto/suite.h"
#include "server/identity/registry.h"

struct key_group {
    uint8_t stored_key[SUITE_SHARED_STORED_BYTES];
    uint8_t key[SUITE_SHARED_KEY_BYTES];
    uint64_t group;          /* hash of the client group (tenant) of all its members */
    uint32_t admitted_count; /* members ever admitted; 0 once it is closed to new members */
    uint32_t member_count;
    uint64_t admit_until_ms; /* if `derives_keys`: when it closes to new members */
    bool derives_keys, for_sleepers;
};
static_assert(sizeof(struct key_group) % CACHE_LINE_BYTES == 0, "a key schedule must not span an extra cache line");

/* Selects the key group that a session joins, and sets its limits. */
struct key_group_params {
    uint64_t group;
    bool derives_keys;     /* its key is a master key, which must never be sent to a client */
    bool for_sleepers;     /* sleepers' keys last for days, and must not prolong other clients' master key */
    uint64_t max_admitted; /* limit on the members that it ever admits */
    uint64_t now_ms, admit_period_ms;
};

struct key_groups {
    pthread_mutex_t lock;
    const struct registry *registry;
    struct slot_table table;
    struct hash_index open_groups; /* key groups that still admit members, by client group */
};

/* Initializes `groups`, which must be zeroed. Returns false if out of memory; call key_groups_destroy even then. */
bool key_groups_init(struct key_groups *groups, const struct registry *registry);
void key_groups_destroy(struct key_groups *groups);

/* Adds a member to the open key group that matches `params`, creating one with a random key if necessary. Returns its
 * index, or TABLE_NONE if out of memory. Sets `*serial` to the member's serial number, which a key group that derives
 * keys never reuses. */
uint32_t key_group_join(struct key_groups *groups, const struct key_group_params *params, enum alloc_priority priority,
                        uint32_t *serial);

/* Removes one member from the key group at `index`. Wipes and frees the key group when no member remains. */
void key_group_leave(struct key_groups *groups, uint32_t index);

/* Returns the number of key groups. */
uint32_t key_groups_count(struct key_groups *groups);

/* Returns the key group at `index`. A member may read its keys without the lock. */
static inline struct key_group *key_group_get(const struct key_groups *groups, uint32_t index) {
    return table_get_slot(&groups->table, index);
}

#endif

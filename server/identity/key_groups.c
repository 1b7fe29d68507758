#include "server/identity/key_groups.h"

bool key_groups_init(struct key_groups *groups, const struct registry *registry) {
    pthread_mutex_init(&groups->lock, NULL);
    groups->registry = registry;
    return table_init(&groups->table, 0, TABLE_INDEX_BITS, &(size_t){sizeof(struct key_group)}, 1) &&
           index_init(&groups->open_groups, 4);
}

void key_groups_destroy(struct key_groups *groups) {
    index_destroy(&groups->open_groups);
    table_destroy(&groups->table);
    pthread_mutex_destroy(&groups->lock);
}

static uint64_t hash_client_group(const struct key_groups *groups, uint64_t group) {
    return registry_hash(groups->registry, &group, sizeof group);
}

static void close_to_new_members(struct key_groups *groups, uint32_t index) {
    struct key_group *key_group = key_group_get(groups, index);
    index_remove(&groups->open_groups, hash_client_group(groups, key_group->group), index);
    key_group->admitted_count = 0;
}

static bool may_admit_member(const struct key_group *key_group, const struct key_group_params *params) {
    return key_group->admitted_count < params->max_admitted &&
           (!key_group->derives_keys ||
            (key_group->admitted_count < UINT32_MAX && params->now_ms < key_group->admit_until_ms));
}

/* Implements key_group_join. The caller holds `groups->lock`. */
static uint32_t join_locked(struct key_groups *groups, const struct key_group_params *params,
                            enum alloc_priority priority) {
    uint64_t hash = hash_client_group(groups, params->group);
    INDEX_FOR_EACH (entry, &groups->open_groups, hash) {
        uint32_t index = index_get_value(entry);
        struct key_group *key_group = key_group_get(groups, index);
        if (key_group->group != params->group || key_group->derives_keys != params->derives_keys ||
            key_group->for_sleepers != params->for_sleepers)
            continue;
        if (!may_admit_member(key_group, params)) {
            close_to_new_members(groups, index);
            break;
        }
        key_group->admitted_count += key_group->admitted_count < UINT32_MAX;
        key_group->member_count++;
        return index;
    }
    uint32_t index = index_alloc_slot(&groups->open_groups, hash, &groups->table, 0, priority);
    if (index == TABLE_NONE)
        return TABLE_NONE;
    struct key_group *key_group = key_group_get(groups, index);
    *key_group = (struct key_group){.group = params->group,
                                    .admitted_count = 1,
                                    .member_count = 1,
                                    .admit_until_ms = params->now_ms + params->admit_period_ms,
                                    .derives_keys = params->derives_keys,
                                    .for_sleepers = params->for_sleepers};
    randombytes_buf(key_group->key, sizeof key_group->key);
    suite_store_shared_key(key_group->key, key_group->stored_key);
    return index;
}

uint32_t key_group_join(struct key_groups *groups, const struct key_group_params *params, enum alloc_priority priority,
                        uint32_t *serial) {
    pthread_mutex_lock(&groups->lock);
    uint32_t index = join_locked(groups, params, priority);
    *serial = index != TABLE_NONE ? key_group_get(groups, index)->admitted_count : 0;
    pthread_mutex_unlock(&groups->lock);
    return index;
}

void key_group_leave(struct key_groups *groups, uint32_t index) {
    struct key_group *key_group = key_group_get(groups, index);
    pthread_mutex_lock(&groups->lock);
    if (--key_group->member_count == 0) {
        if (key_group->admitted_count > 0)
            close_to_new_members(groups, index);
        sodium_memzero(key_group, sizeof *key_group);
        table_free_slot(&groups->table, index);
    }
    pthread_mutex_unlock(&groups->lock);
}

uint32_t key_groups_count(struct key_groups *groups) {
    pthread_mutex_lock(&groups->lock);
    uint32_t count = groups->table.allocated_count;
    pthread_mutex_unlock(&groups->lock);
    return count;
}

#include "server/session/keys.h"

bool session_init_key(struct sessions *sessions, const struct session_ref *ref, enum alloc_priority priority,
                      struct grant *grant, uint8_t *key) {
    const struct suite *suite = ref->suite;
    if (suite_has_key_groups(suite)) {
        const struct settings *settings = sessions_get_settings(sessions);
        const struct key_group_params params = {.group = link_get_policy(sessions, ref->link)->group,
                                                .derives_keys = suite->has_derived_keys,
                                                .for_sleepers = suite->has_derived_keys && ref->link->sleeper,
                                                .max_admitted = settings->key_group_size,
                                                .now_ms = context_now_ms(sessions->context),
                                                .admit_period_ms = settings->key_lifetime_ms};
        uint32_t serial, index = key_group_join(&sessions->shared->key_groups, &params, priority, &serial);
        if (index == TABLE_NONE)
            return false;
        memcpy(key + suite->stored_bytes, &index, sizeof index);
        const struct key_group *key_group = key_group_get(&sessions->shared->key_groups, index);
        if (suite->has_derived_keys) {
            store_be32(key, serial);
            suite_derive_key(key_group->stored_key, key, grant->key);
            return true;
        }
        memcpy(grant->cluster_key, key_group->key, SUITE_SHARED_KEY_BYTES);
    }
    suite_store_key(suite, grant->key, key);
    return true;
}

void session_wipe_key(struct sessions *sessions, const struct suite *suite, uint8_t *key) {
    if (suite_has_key_groups(suite))
        key_group_leave(&sessions->shared->key_groups, session_get_key_group(suite, key));
    sodium_memzero(key, session_get_key_size(suite));
}

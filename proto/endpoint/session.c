/* One session's key and counters, and the key group schedules that sessions share. */
#include <sodium.h>
#include <stdlib.h>

#include "proto/endpoint/internal.h"

/* Returns a new reference to the recently used shared key equal to `key`, or creates one. Returns NULL if allocation
 * fails. */
static struct shared_key *acquire_shared_key(struct engine *engine, const uint8_t *key) {
    for (size_t age = 0; age < ENGINE_RECENT_SHARED_KEYS; age++) {
        struct shared_key *shared_key =
            engine->recent_shared_keys[(engine->next_recent - 1 - age) % ENGINE_RECENT_SHARED_KEYS];
        if (shared_key != NULL && crypto_verify_32(shared_key->key, key) == 0) {
            shared_key->reference_count++;
            return shared_key;
        }
    }
    struct shared_key *shared_key = malloc(sizeof *shared_key);
    if (shared_key == NULL)
        return NULL;
    shared_key->reference_count = 1;
    memcpy(shared_key->key, key, sizeof shared_key->key);
    suite_store_shared_key(key, shared_key->stored);
    engine->recent_shared_keys[engine->next_recent++ % ENGINE_RECENT_SHARED_KEYS] = shared_key;
    return shared_key;
}

static void release_shared_key(struct engine *engine, struct shared_key *shared_key) {
    if (shared_key == NULL || --shared_key->reference_count > 0)
        return;
    for (size_t i = 0; i < ENGINE_RECENT_SHARED_KEYS; i++)
        if (engine->recent_shared_keys[i] == shared_key)
            engine->recent_shared_keys[i] = NULL;
    sodium_memzero(shared_key, sizeof *shared_key);
    free(shared_key);
}

bool endpoint_session_install(struct engine *engine, const struct suite *suite, const struct grant *grant,
                              struct endpoint_session *session) {
    struct shared_key *shared_key = suite->shares_key ? acquire_shared_key(engine, grant->cluster_key) : NULL;
    if (suite->shares_key && shared_key == NULL)
        return false;
    *session = (struct endpoint_session){.id = grant->session, .shared_key = shared_key};
    suite_store_key(suite, grant->key, session->key);
    return true;
}

void endpoint_session_wipe(struct engine *engine, const struct suite *suite, struct endpoint_session *session) {
    engine_seal(engine);
    release_shared_key(engine, session->shared_key);
    sodium_memzero(session, endpoint_session_get_size(suite));
}

struct endpoint_session *endpoint_session_new(struct engine *engine, const struct suite *suite,
                                              const struct grant *grant) {
    struct endpoint_session *session = malloc(endpoint_session_get_size(suite));
    if (session != NULL && endpoint_session_install(engine, suite, grant, session))
        return session;
    free(session);
    return NULL;
}

void endpoint_session_free(struct engine *engine, const struct suite *suite, struct endpoint_session *session) {
    if (session != NULL)
        endpoint_session_wipe(engine, suite, session);
    free(session);
}

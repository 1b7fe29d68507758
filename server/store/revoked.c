#include "server/store/revoked.h"

#include "server/config/revocations.h"

void revoked_view_set(struct revoked_view *view, const struct config_snapshot *config) {
    pthread_mutex_lock(&view->lock);
    view->config = config;
    bool is_empty = revocations_get_count(config->revocations) == 0 && renewals_get_count(config->renewals) == 0;
    view->digest =
        is_empty ? 0 : (revocations_get_digest(config->revocations) + renewals_get_digest(config->renewals)) | 1;
    pthread_mutex_unlock(&view->lock);
}

bool revoked_view_is_revoked(struct revoked_view *view, const char *group, uint64_t name, uint64_t issued_us) {
    if (view->digest == 0)
        return false;
    pthread_mutex_lock(&view->lock);
    bool is_revoked = config_is_revoked(view->config, group, name, issued_us);
    pthread_mutex_unlock(&view->lock);
    return is_revoked;
}

bool revoked_view_find_renewal(struct revoked_view *view, const struct renewal_query *query,
                               struct credential *renewal) {
    if (view->digest == 0)
        return false;
    pthread_mutex_lock(&view->lock);
    bool found = config_find_renewal(view->config, query, renewal) == RENEWAL_FOUND;
    pthread_mutex_unlock(&view->lock);
    return found;
}

/* Stub implementation of cluster.h for a build with THRONG_NATS off. cluster_new always fails, so the functions that
 * need a cluster are unreachable. */
#include <stdlib.h>

#include "server/cluster/cluster.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

struct cluster *cluster_new(const char *directory, const struct settings *settings, struct error *error) {
    error_format(error, "this throngd was built without NATS; empty backplane.url, or build it with -DTHRONG_NATS=ON");
    return NULL;
}

void cluster_free(struct cluster *cluster) {}

const struct remote_handlers *cluster_get_handlers(const struct cluster *cluster) {
    abort();
}

bool cluster_start(struct cluster *cluster, struct error *error) {
    abort();
}

struct revocation_batch cluster_dequeue_revocations(struct cluster *cluster) {
    abort();
}

struct cluster_progress cluster_get_progress(const struct cluster *cluster) {
    abort();
}

void cluster_listen_for_control(struct cluster *cluster, enum cluster_channel channel, uv_async_t *listener) {
    abort();
}

void cluster_send_control(struct cluster *cluster, enum cluster_channel channel, struct control_message *message) {
    abort();
}

struct control_message *cluster_receive_control(struct cluster *cluster, enum cluster_channel channel) {
    abort();
}

size_t cluster_list_peers(struct cluster *cluster, uint32_t peering_ids[CLUSTER_MAX_PEERS]) {
    abort();
}

void cluster_leave(struct cluster *cluster, struct relay *relay, uint64_t timeout_ms) {
    abort();
}

// NOLINTEND(misc-unused-parameters)

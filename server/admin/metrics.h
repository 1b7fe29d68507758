/* Writes the node's metrics to `out` in the Prometheus text format. Label values are static strings, so they need no
 * escaping. */
#ifndef THRONG_SERVER_ADMIN_METRICS_H
#define THRONG_SERVER_ADMIN_METRICS_H

#include "server/admin/credential_counts.h"
#include "server/node/node.h"

void metrics_write(struct node *node, struct credential_counts_cache *credential_counts, FILE *out);

/* Returns "tcp", "udp" or "gateway" for `transport`. */
const char *metrics_get_transport_label(unsigned transport);

#endif

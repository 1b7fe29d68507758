/* Durable message workload: sends and consumes messages, and verifies that each arrives once, intact and in order. */
#ifndef THRONG_LOADTEST_LOAD_MAIL_TRAFFIC_H
#define THRONG_LOADTEST_LOAD_MAIL_TRAFFIC_H

#include "loadtest/load/traffic.h"

enum { MAIL_TRAFFIC_MIN_SIZE = 16, MAIL_TRAFFIC_MAX_MAILBOXES = 100000000 };

/* Creates the workload. The `mailbox_count` mailboxes are ports spread evenly over the pool's names, and each link
 * consumes its own. Every client sends, and every mailbox receives. `pool` must not grow afterwards. */
struct mail_traffic *mail_traffic_new(struct client_pool *pool, uint64_t mailbox_count, uint64_t seed);

/* Frees `traffic`. Accepts NULL. */
void mail_traffic_free(struct mail_traffic *traffic);

/* Runs WORKLOAD_DURABLE or WORKLOAD_BACKLOG, with the contract of traffic_run. A message counts as delivered once the
 * relay has confirmed its acknowledgement. */
bool mail_traffic_run(struct mail_traffic *traffic, const struct load *load, struct totals *totals,
                      struct error *error);

#endif

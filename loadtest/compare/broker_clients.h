/* A pool of broker clients. They use the same socket code and windows as the relay's clients, and also verify every
 * message. */
#ifndef THRONG_LOADTEST_COMPARE_BROKER_CLIENTS_H
#define THRONG_LOADTEST_COMPARE_BROKER_CLIENTS_H

#include "loadtest/compare/broker.h"
#include "loadtest/load/testbed.h"

enum { BROKER_CLIENTS_MIN_SIZE = 8, BROKER_CLIENTS_MAX_SIZE = 2048 };

struct broker_clients;

/* Connects and subscribes `client_count` clients, and sends a probe message through each. With `share_topic` they also
 * subscribe to the shared topic of WORKLOAD_PUBLISH, on which client 0 publishes. Returns NULL with `error` set on
 * failure. */
struct broker_clients *broker_clients_new(const struct broker *broker, uint32_t client_count, bool share_topic,
                                          struct error *error);

/* Disconnects the clients and frees `pool`. Accepts NULL. */
void broker_clients_free(struct broker_clients *pool);

/* Runs `load` (its workload, size, window and duration) and fills `trial`. Fails unless every message arrives intact at
 * the right client. */
bool broker_clients_run_trial(struct broker_clients *pool, const struct load *load, struct trial *trial,
                              struct error *error);

#endif

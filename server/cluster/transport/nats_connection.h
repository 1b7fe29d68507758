/* The connection to NATS. A dedicated thread connects, reads and writes, because nats.c can block in each operation. */
#ifndef THRONG_SERVER_CLUSTER_TRANSPORT_NATS_CONNECTION_H
#define THRONG_SERVER_CLUSTER_TRANSPORT_NATS_CONNECTION_H

#include <sys/queue.h>
#include <uv.h>

#include "server/config/settings.h"

enum { NATS_SUBJECT_BYTES = 48, NATS_SUBJECT_COUNT = 2 };

struct nats_subject {
    char text[NATS_SUBJECT_BYTES];
};

struct nats_message {
    STAILQ_ENTRY(nats_message) next;
    struct nats_subject subject; /* set only for an outgoing message */
    size_t size;
    uint8_t bytes[];
};

/* Allocates a message with `size` payload bytes from the memory budget. Returns NULL if the budget is exhausted. */
struct nats_message *nats_message_new(size_t size);

/* Frees `message` and refunds the memory budget. */
void nats_message_free(struct nats_message *message);

struct nats_connection;

/* Reads the NATS credentials without connecting. Paths in `settings` may be relative to `directory`. A server whose
 * max_payload is below `min_payload` bytes will be rejected. Returns NULL and sets `error` on failure. */
struct nats_connection *nats_connection_new(const char *directory, const struct settings *settings, size_t min_payload,
                                            struct error *error);

/* Starts the I/O thread, which subscribes to `subjects` and reconnects indefinitely with exponential backoff. Until
 * nats_connection_stop, `wakeup` is signalled when a message arrives or the connection state changes. Returns false if
 * the thread cannot be created. */
bool nats_connection_start(struct nats_connection *nats, const struct nats_subject subjects[NATS_SUBJECT_COUNT],
                           uv_async_t *wakeup);

/* Flushes the outgoing queue, disconnects and stops the thread. Blocks for at most about 2 seconds. */
void nats_connection_stop(struct nats_connection *nats);

/* Frees `nats`; if it was started, call nats_connection_stop first. Accepts NULL. */
void nats_connection_free(struct nats_connection *nats);

/* Enqueues `message` and takes ownership of it. Drops it if disconnected or the queue is full. Never blocks. */
void nats_connection_publish(struct nats_connection *nats, struct nats_message *message);

/* Dequeues a received message, which the caller frees, or returns NULL. Never blocks. */
struct nats_message *nats_connection_receive(struct nats_connection *nats);

/* Returns the number of connections established so far. */
uint64_t nats_connection_get_connect_count(const struct nats_connection *nats);

/* Returns the number of messages dropped in either direction. */
uint64_t nats_connection_get_dropped_count(const struct nats_connection *nats);

/* Returns the max_payload, in bytes, of the most recently connected server. */
size_t nats_connection_get_max_payload(const struct nats_connection *nats);

/* Watchdog: aborts a connection attempt that has timed out, or a connection that is idle past its timeout. Call several
 * times a second, and publish to one of the subscribed subjects twice a second as a keepalive. */
void nats_connection_check_deadline(struct nats_connection *nats);

#endif

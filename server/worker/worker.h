/* A worker is a thread with an event loop and its own share of the clients. Only this directory uses struct worker. */
#ifndef THRONG_SERVER_WORKER_WORKER_H
#define THRONG_SERVER_WORKER_WORKER_H

#include "common/batching.h"
#include "server/routing/remote.h"
#include "server/transport/bind.h"
#include "server/worker/input.h"
#include "server/worker/sweep.h"

enum { WORKER_MAX_QUEUED_SOCKETS = 256 };

struct worker;
typedef void worker_fn(struct worker *worker, void *argument);

/* Sockets and calls that the main thread passes to a worker. */
struct worker_requests {
    pthread_mutex_t lock;
    pthread_cond_t call_done;
    int sockets[WORKER_MAX_QUEUED_SOCKETS];
    size_t socket_count;
    worker_fn *call;
    void *argument;
};

struct worker {
    /* The worker's modules. Each is owned by the directory that declares it, and depends only on those above it. */
    struct context context;
    struct transport transport;
    struct sessions sessions;
    struct router router;
    struct handshakes handshakes;
    struct frame_input input;
    struct sweep sweep;

    pthread_t thread;
    uv_check_t iteration_end;
    uv_idle_t busy_idle;
    uv_timer_t tick;
    struct batching batching;
    bool tick_pending;
    uint64_t drain_deadline_ms;
    struct worker_requests requests;
};

struct relay {
    struct shared_sessions sessions;
    struct shared_routing routing;
    uint8_t cookie_key[COOKIE_KEY_BYTES];

    /* The remaining fields belong to the main thread. */
    struct worker *workers[SETTINGS_MAX_WORKERS]; /* the cluster thread, if any, is last */
    unsigned started_count;                       /* workers whose threads have started */
    const struct config_snapshot *config;
    struct bound_sockets sockets;
    struct listener *listener;
};

/* The functions below are called from the main thread. */

/* Creates a worker without starting its thread. `remote` is NULL except for the cluster thread. Returns NULL if out of
 * memory or descriptors. */
struct worker *worker_create(struct relay *relay, unsigned worker_index, const struct remote_handlers *remote);

/* Starts the worker's thread. All workers of the relay must already exist. Returns false on failure. */
bool worker_start(struct worker *worker);

/* Runs `fn` with `argument` on the worker's thread, between two batches, and blocks until it returns. */
void worker_call(struct worker *worker, worker_fn *fn, void *argument);

/* Passes ownership of the accepted socket `fd` to `worker`. Returns false, and the caller keeps `fd`, if the worker's
 * socket queue is full. */
bool worker_enqueue_socket(struct worker *worker, int fd);

/* The three shutdown phases, in order, for worker_call. Every worker must finish one phase before any starts the next.
 * The argument of worker_drain points to a uint64_t: the milliseconds over which to spread the clients' reconnects. */
worker_fn worker_stop_reading, worker_deliver_inbox, worker_drain;

/* Waits for the thread of a draining worker, which exits once its links are closed and its store requests are complete.
 * Sockets that are still open at relay.drain_timeout are closed. */
void worker_join(struct worker *worker);

/* Frees `worker`, which may be NULL. No worker thread may be running. */
void worker_destroy(struct worker *worker);

#endif

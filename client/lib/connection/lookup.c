#include "client/lib/connection/lookup.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/bytes.h"

struct lookup {
    uv_async_t async;
    struct hostport target;
    pthread_mutex_t lock; /* protects the fields below */
    bool done, closed;
    bool released; /* by the loop; whichever of the loop and the thread finishes last frees the lookup */
    int status;
    struct addrinfo *addresses;
};

static int resolve_host(const struct hostport *target, int flags, struct addrinfo **addresses) {
    char port[8];
    snprintf(port, sizeof port, "%u", target->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags | AI_NUMERICSERV};
    return getaddrinfo(target->host, port, &hints, addresses);
}

struct addrinfo *lookup_parse_numeric(const struct hostport *target) {
    struct addrinfo *addresses;
    return resolve_host(target, AI_NUMERICHOST, &addresses) == 0 ? addresses : NULL;
}

static void free_lookup(struct lookup *lookup) {
    uv_freeaddrinfo(lookup->addresses);
    pthread_mutex_destroy(&lookup->lock);
    free(lookup);
}

static void *run_lookup_thread(void *opaque) {
    struct lookup *lookup = opaque;
    struct addrinfo *addresses;
    int status = resolve_host(&lookup->target, 0, &addresses);
    pthread_mutex_lock(&lookup->lock);
    lookup->done = true;
    lookup->status = status;
    lookup->addresses = status == 0 ? addresses : NULL;
    if (!lookup->closed)
        uv_async_send(&lookup->async);
    bool is_last_owner = lookup->released;
    pthread_mutex_unlock(&lookup->lock);
    if (is_last_owner)
        free_lookup(lookup);
    return NULL;
}

/* Starts the thread with all signals blocked, so that it receives none of the application's. */
static bool start_thread(struct lookup *lookup) {
    sigset_t all_signals, previous_mask;
    pthread_t thread;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    bool started = pthread_create(&thread, NULL, run_lookup_thread, lookup) == 0;
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
    if (started)
        pthread_detach(thread);
    return started;
}

struct lookup *lookup_start(uv_loop_t *loop, const struct hostport *target, uv_async_cb on_done, void *owner) {
    struct lookup *lookup = malloc(sizeof *lookup);
    if (lookup == NULL)
        return NULL;
    *lookup = (struct lookup){.target = *target, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (uv_async_init(loop, &lookup->async, on_done) != 0) {
        free(lookup);
        return NULL;
    }
    lookup->async.data = owner;
    if (!start_thread(lookup)) {
        lookup->done = true;
        lookup->status = EAI_MEMORY;
    }
    return lookup;
}

bool lookup_poll_result(struct lookup *lookup, int *status, struct addrinfo **addresses) {
    pthread_mutex_lock(&lookup->lock);
    bool done = lookup->done;
    *status = lookup->status;
    *addresses = lookup->addresses;
    lookup->addresses = NULL;
    pthread_mutex_unlock(&lookup->lock);
    return done;
}

void lookup_close(struct lookup *lookup, uv_close_cb on_closed) {
    pthread_mutex_lock(&lookup->lock);
    lookup->closed = true;
    pthread_mutex_unlock(&lookup->lock);
    uv_close((uv_handle_t *)&lookup->async, on_closed);
}

void lookup_release(uv_handle_t *handle) {
    struct lookup *lookup = CONTAINER_OF(handle, struct lookup, async);
    pthread_mutex_lock(&lookup->lock);
    lookup->released = true;
    bool is_last_owner = lookup->done;
    pthread_mutex_unlock(&lookup->lock);
    if (is_last_owner)
        free_lookup(lookup);
}

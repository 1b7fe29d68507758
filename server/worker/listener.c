#include "server/worker/listener.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "server/base/log.h"

enum {
    MAX_ACCEPTS_PER_EVENT = 64,
    TICK_MS = 20,
    RESERVED_DESCRIPTORS = 24, /* for the admin endpoint, the control socket, reloads and the relay's own files */
    TRIM_BYTES = 4 << 20,
    TRIM_PERIOD_MS = 1000,
    LOG_INTERVAL_MS = 60000,
};

struct listener {
    struct relay *relay;
    uv_poll_t polls[SETTINGS_MAX_LISTEN]; /* of the relay's TCP sockets */
    size_t poll_count;
    uv_timer_t tick;
    int pending_fd; /* accepted, but its worker's socket queue was full; or -1 */
    uint64_t available_descriptors, pause_count, tick_count, next_log_ms, trim_after_ms;
    size_t peak_used_bytes;
    unsigned closed_handle_count;
};

/* Returns the worker with the fewest connections. If a limit has been reached, returns NULL and sets `*limit` to its
 * description. */
static struct worker *choose_worker(const struct listener *listener, const char **limit) {
    const struct relay *relay = listener->relay;
    struct worker *least_loaded = relay->workers[0];
    uint64_t total = 0, max_connections = relay->config->settings.max_connections;
    for (unsigned i = 0; i < relay->routing.worker_count; i++) {
        total += relay->workers[i]->transport.connection_count;
        if (relay->workers[i]->transport.connection_count < least_loaded->transport.connection_count)
            least_loaded = relay->workers[i];
    }
    if (total >= listener->available_descriptors)
        *limit = "the descriptor limit; raise it with ulimit -n or LimitNOFILE";
    else if (max_connections != 0 && total >= max_connections)
        *limit = "the connection limit; raise limits.connections";
    else if (!budget_has_headroom(ALLOC_BACKLOG))
        *limit = "the memory budget; raise relay.max_memory";
    else
        return least_loaded;
    return NULL;
}

/* Stops polling one listening socket until on_tick restarts it, and logs `limit` at most once per LOG_INTERVAL_MS. */
static void pause_accepting(uv_poll_t *poll, const char *limit) {
    struct listener *listener = poll->data;
    uv_poll_stop(poll);
    listener->pause_count++;
    uint64_t now_ms = uv_now(listener->tick.loop);
    if (now_ms < listener->next_log_ms)
        return;
    listener->next_log_ms = now_ms + LOG_INTERVAL_MS;
    log_rate_limited("accepting", "new connections must wait: the relay is at %s", limit);
}

static void on_connection(uv_poll_t *poll, int status, int events) {
    struct listener *listener = poll->data;
    (void)status, (void)events;
    for (unsigned i = 0; i < MAX_ACCEPTS_PER_EVENT; i++) {
        const char *limit = "";
        struct worker *worker = choose_worker(listener, &limit);
        if (worker == NULL) {
            if (i == 0) /* only then is a connection known to be waiting */
                pause_accepting(poll, limit);
            return;
        }
        if (listener->pending_fd < 0)
            listener->pending_fd = accept4(listener->relay->sockets.tcp_fds[poll - listener->polls], NULL, NULL,
                                           SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (listener->pending_fd < 0) {
            if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
                pause_accepting(poll,
                                "the system's limit of descriptors or socket memory; see throngd check --clients");
            return;
        }
        if (!worker_enqueue_socket(worker, listener->pending_fd)) {
            uv_poll_stop(poll);
            return;
        }
        listener->pending_fd = -1;
    }
}

/* Reports the store's memory to the budget, and returns free heap to the system once usage has fallen from its peak. */
static void maintain_memory(struct listener *listener) {
    if (listener->relay->routing.store != NULL)
        budget_set_external_usage(store_get_memory_usage(listener->relay->routing.store));
    size_t used = budget_get_used();
    listener->peak_used_bytes = MAX(listener->peak_used_bytes, used);
    if (listener->peak_used_bytes - used >= MAX(TRIM_BYTES, listener->peak_used_bytes / 16) &&
        uv_now(listener->tick.loop) >= listener->trim_after_ms) {
        listener->trim_after_ms = uv_now(listener->tick.loop) + TRIM_PERIOD_MS;
        malloc_trim(0);
        listener->peak_used_bytes = used;
    }
}

static void on_tick(uv_timer_t *timer) {
    struct listener *listener = timer->data;
    const char *limit;
    maintain_memory(listener);
    listener->tick_count++; /* rotates the first socket, so that all share freed capacity */
    for (size_t i = 0; i < listener->poll_count; i++) {
        uv_poll_t *poll = &listener->polls[(listener->tick_count + i) % listener->poll_count];
        if (uv_is_active((uv_handle_t *)poll) || choose_worker(listener, &limit) == NULL)
            continue;
        uv_poll_start(poll, UV_READABLE, on_connection);
        on_connection(poll, 0, UV_READABLE);
    }
}

static uint64_t count_available_descriptors(void) {
    struct rlimit limit;
    int lowest_free = dup(STDERR_FILENO);
    if (lowest_free < 0)
        return 1;
    close(lowest_free);
    getrlimit(RLIMIT_NOFILE, &limit);
    uint64_t reserved = (uint64_t)lowest_free + RESERVED_DESCRIPTORS;
    return MAX(limit.rlim_cur, reserved + 1) - reserved;
}

struct listener *listener_start(struct relay *relay, uv_loop_t *loop) {
    struct listener *listener = malloc(sizeof *listener);
    if (listener == NULL)
        return NULL;
    *listener =
        (struct listener){.relay = relay, .pending_fd = -1, .available_descriptors = count_available_descriptors()};
    uv_timer_init(loop, &listener->tick);
    listener->tick.data = listener;
    for (; listener->poll_count < relay->sockets.tcp_count; listener->poll_count++) {
        uv_poll_t *poll = &listener->polls[listener->poll_count];
        if (uv_poll_init(loop, poll, relay->sockets.tcp_fds[listener->poll_count]) != 0) {
            listener_stop(listener);
            return NULL;
        }
        poll->data = listener;
        uv_poll_start(poll, UV_READABLE, on_connection);
    }
    uv_timer_start(&listener->tick, on_tick, TICK_MS, TICK_MS);
    return listener;
}

uint64_t listener_get_pause_count(const struct listener *listener) {
    return listener->pause_count;
}

static void on_closed(uv_handle_t *handle) {
    struct listener *listener = handle->data;
    if (++listener->closed_handle_count == listener->poll_count + 1)
        free(listener);
}

void listener_stop(struct listener *listener) {
    if (listener->pending_fd >= 0)
        close(listener->pending_fd);
    for (size_t i = 0; i < listener->poll_count; i++)
        uv_close((uv_handle_t *)&listener->polls[i], on_closed);
    uv_close((uv_handle_t *)&listener->tick, on_closed);
}

#include "client/cli/reset.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>
#include <uv.h>

enum {
    POLL_INTERVAL_MS = 10, /* Linux has no event for an empty send queue */
    /* Timeouts for a peer that reads nothing. A peer that has sent more data may be blocked in a write, and never
     * read. */
    STALL_TIMEOUT_MS = 30000,
    WRITING_PEER_STALL_TIMEOUT_MS = 3000,
};

struct draining_socket {
    int fd, unsent_bytes;
    uint64_t last_progress_ms;
};

static struct {
    uv_timer_t timer;
    size_t count;
    struct draining_socket sockets[RESET_MAX_DRAINING_SOCKETS];
} state;

void reset_set_on_close(int fd, bool enable) {
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = enable}, sizeof(struct linger));
}

void reset_socket(int fd) {
    reset_set_on_close(fd, true);
    close(fd);
}

static int get_queued_bytes(int fd, bool is_send_queue) {
    int bytes = 0;
    return (is_send_queue ? ioctl(fd, TIOCOUTQ, &bytes) : ioctl(fd, FIONREAD, &bytes)) == 0 ? bytes : 0;
}

/* Updates the progress of `entry`. Returns false once its send queue is empty, has failed, or has timed out. */
static bool poll_drain_progress(struct draining_socket *entry) {
    uint64_t now_ms = uv_now(uv_default_loop());
    struct pollfd errors = {.fd = entry->fd};
    int unsent_bytes = get_queued_bytes(entry->fd, true);
    if (unsent_bytes != entry->unsent_bytes)
        entry->last_progress_ms = now_ms;
    entry->unsent_bytes = unsent_bytes;
    return unsent_bytes > 0 && poll(&errors, 1, 0) >= 0 && !(errors.revents & POLLERR) &&
           now_ms - entry->last_progress_ms <
               (get_queued_bytes(entry->fd, false) > 0 ? WRITING_PEER_STALL_TIMEOUT_MS : STALL_TIMEOUT_MS);
}

static void reset_and_remove(size_t index) {
    reset_socket(state.sockets[index].fd);
    state.sockets[index] = state.sockets[--state.count];
}

static void on_poll_timer(uv_timer_t *timer) {
    for (size_t i = state.count; i-- > 0;)
        if (!poll_drain_progress(&state.sockets[i]))
            reset_and_remove(i);
    if (state.count == 0)
        uv_timer_stop(timer);
}

void reset_socket_after_drain(int fd) {
    struct draining_socket entry = {.fd = fd};
    if (!poll_drain_progress(&entry)) {
        reset_socket(fd);
        return;
    }
    if (state.count == RESET_MAX_DRAINING_SOCKETS) {
        size_t oldest_index = 0;
        for (size_t i = 1; i < state.count; i++)
            if (state.sockets[i].last_progress_ms < state.sockets[oldest_index].last_progress_ms)
                oldest_index = i;
        reset_and_remove(oldest_index);
    }
    state.sockets[state.count++] = entry;
    if (state.timer.loop == NULL)
        uv_timer_init(uv_default_loop(), &state.timer);
    if (!uv_is_active((uv_handle_t *)&state.timer))
        uv_timer_start(&state.timer, on_poll_timer, POLL_INTERVAL_MS, POLL_INTERVAL_MS);
}

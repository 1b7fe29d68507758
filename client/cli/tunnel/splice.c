#include "client/cli/tunnel/splice.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client/cli/reset.h"

enum {
    READ_BUFFER_BYTES = 256 * 1024,
    /* How much the stream's peer may write to a failed socket, while it leaves that socket's last bytes unread. */
    MAX_DISCARDED_BYTES = 8 * 1024 * 1024,
    RESERVED_DESCRIPTORS = RESET_MAX_DRAINING_SOCKETS + 32,
};

struct splice {
    uv_poll_t poll;
    struct throng_stream *stream;
    int fd, poll_events;
    int error; /* the socket's errno; the stream is reset after the received data is forwarded */
    size_t discarded_bytes;
    bool may_read;      /* the stream had free space at the last check */
    bool write_blocked; /* the stream holds bytes that the socket did not accept */
    bool read_finished;
    bool polls_for_reset; /* even while neither reading nor writing */
};

static void on_socket_ready(uv_poll_t *poll, int status, int events);

/* Updates the polled events. libuv reports errors only while some event is polled, so an idle socket polls for urgent
 * data. */
static void update_poll_events(struct splice *splice) {
    int events =
        (splice->may_read && !splice->read_finished ? UV_READABLE : 0) | (splice->write_blocked ? UV_WRITABLE : 0);
    if (events == 0 && splice->polls_for_reset)
        events = UV_PRIORITIZED;
    if (splice->error != 0)
        events = 0;
    if (events != splice->poll_events)
        uv_poll_start(&splice->poll, events, on_socket_ready);
    splice->poll_events = events;
}

static void reset_stream(struct splice *splice, int error) {
    splice->error = error;
    splice->read_finished = true;
    throng_stream_reset(splice->stream, strerror(error));
}

/* Copies one chunk from the socket to the stream. Returns whether it copied any bytes. */
static bool read_chunk(struct splice *splice) {
    static char bytes[READ_BUFFER_BYTES];
    size_t free_space = throng_stream_room(splice->stream);
    splice->may_read = free_space > 0;
    if (free_space == 0)
        return false;
    ssize_t length = recv(splice->fd, bytes, MIN(free_space, sizeof bytes), 0);
    if (length > 0 && throng_stream_write(splice->stream, bytes, (size_t)length) == (size_t)length)
        return true;
    if (length > 0) {
        reset_stream(splice, ENOBUFS);
    } else if (length == 0 && splice->error == 0) {
        splice->read_finished = true;
        throng_stream_shutdown(splice->stream);
    } else if (length < 0 && errno != EAGAIN && errno != EINTR) {
        reset_stream(splice, errno);
    }
    return false;
}

/* Forwards received data to the stream. Linux retains the data that a socket received before a reset, but raises no
 * event for it, so after an error this reads all that fits. */
static void read_socket(struct splice *splice) {
    bool made_progress = !splice->read_finished && read_chunk(splice);
    while (made_progress && splice->error != 0)
        made_progress = read_chunk(splice);
    if (splice->error != 0 && (splice->read_finished || recv(splice->fd, &(char){0}, 1, MSG_PEEK) <= 0))
        reset_stream(splice, splice->error);
}

static void handle_socket_error(struct splice *splice, int error) {
    if (splice->error == 0)
        splice->error = error != 0 ? error : ECONNRESET;
    throng_stream_resume(splice->stream); /* Data held for the socket is then discarded. */
    read_socket(splice);
}

static int get_socket_error(int fd) {
    int error = 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    return error;
}

static void on_socket_ready(uv_poll_t *poll, int status, int events) {
    struct splice *splice = poll->data;
    if (status < 0)
        handle_socket_error(splice, get_socket_error(splice->fd));
    if (events & UV_PRIORITIZED) /* urgent data, or both directions closed: either would fire continuously */
        splice->polls_for_reset = false;
    if (events & UV_WRITABLE) {
        splice->write_blocked = false;
        throng_stream_resume(splice->stream);
    }
    if (events & UV_READABLE)
        read_socket(splice);
    update_poll_events(splice);
}

static void write_socket(struct splice *splice, const void *bytes, size_t length) {
    if (splice->error != 0) {
        splice->discarded_bytes += length;
        if (splice->discarded_bytes > MAX_DISCARDED_BYTES)
            reset_stream(splice, splice->error);
        return;
    }
    ssize_t written = send(splice->fd, bytes, length, MSG_NOSIGNAL);
    if (written < 0 && errno != EAGAIN && errno != EINTR) {
        handle_socket_error(splice, errno);
    } else if (written != (ssize_t)length) {
        splice->write_blocked = true;
        throng_stream_hold(splice->stream, length - (size_t)MAX(written, 0));
    }
}

static void free_splice(uv_handle_t *handle) {
    free(handle->data);
}

static void close_socket(struct splice *splice, bool is_clean) {
    uv_close((uv_handle_t *)&splice->poll, free_splice);
    if (is_clean) {
        reset_set_on_close(splice->fd, false);
        close(splice->fd);
    } else {
        (splice->error != 0 ? reset_socket : reset_socket_after_drain)(splice->fd);
    }
}

void splice_handle_event(const struct throng_event *event) {
    struct splice *splice = throng_stream_user(event->stream);
    if (splice == NULL)
        return;
    if (event->type == THRONG_EVENT_STREAM_CLOSED) {
        if (event->status != THRONG_OK && strcmp(event->reason, "reset") != 0)
            connection_log_rate_limited("%s", event->text);
        close_socket(splice, event->status == THRONG_OK);
        return;
    }
    if (event->type == THRONG_EVENT_STREAM_DATA) {
        write_socket(splice, event->payload, event->length);
    } else if (event->type == THRONG_EVENT_STREAM_ENDED) {
        if (splice->error == 0 && shutdown(splice->fd, SHUT_WR) != 0)
            handle_socket_error(splice, get_socket_error(splice->fd));
    } else {
        read_socket(splice); /* immediately, while this stream is scheduled to use the tunnel's window */
    }
    update_poll_events(splice);
}

void splice_attach(int fd, struct throng_stream *stream, bool is_open, int error) {
    struct splice *splice = calloc(1, sizeof *splice);
    if (splice == NULL || uv_poll_init(uv_default_loop(), &splice->poll, fd) != 0) {
        free(splice);
        reset_socket(fd);
        throng_stream_set_user(stream, NULL);
        throng_stream_reset(stream, strerror(ENOMEM));
        return;
    }
    reset_set_on_close(fd, true); /* set now, so that a crash of this process also resets the connection */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    splice->poll.data = splice;
    splice->stream = stream;
    splice->fd = fd;
    splice->may_read = is_open;
    splice->polls_for_reset = true;
    throng_stream_set_user(stream, splice);
    if (error != 0)
        handle_socket_error(splice, error);
    update_poll_events(splice);
}

uint32_t splice_raise_fd_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return UINT32_MAX;
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    return (uint32_t)MIN(limit.rlim_cur - MIN(limit.rlim_cur / 2, RESERVED_DESCRIPTORS), UINT32_MAX);
}

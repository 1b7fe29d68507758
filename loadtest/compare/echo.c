#include "loadtest/compare/echo.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/batching.h"
#include "common/bytes.h"
#include "common/clock.h"
#include "loadtest/report/text.h"

enum {
    MAX_EVENTS = 1024,
    BATCH_SIZE = 64,
    DATAGRAM_BYTES = 2048 + 64,
    RECEIVE_BUFFER_BYTES = 16 << 20,
    STOP_CHECK_MS = 100
};

enum { FORWARDER_BUFFER_BYTES = 128 << 10 };

struct forwarder_connection {
    int fd;
    size_t input_length, output_length;
    uint8_t input[FORWARDER_BUFFER_BYTES], output[FORWARDER_BUFFER_BYTES];
};

struct echo {
    int fd, epoll;
    pthread_t thread;
    atomic_bool stopping;
    uint8_t bytes[BATCH_SIZE * DATAGRAM_BYTES];
    struct forwarder_connection connections[FORWARDER_MAX_CONNECTIONS], *by_index[FORWARDER_MAX_CONNECTIONS];
};

int echo_bind_loopback(int type, union netaddr *address) {
    *address = (union netaddr){.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    socklen_t size = sizeof address->v4;
    int fd = socket(AF_INET, type | SOCK_CLOEXEC, 0);
    if (fd < 0 || (bind(fd, &address->any, size) == 0 && getsockname(fd, &address->any, &size) == 0))
        return fd;
    close(fd);
    return -1;
}

static void add_to_epoll(const struct echo *echo, int fd) {
    epoll_ctl(echo->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
}

static void *serve_tcp(void *context) {
    struct echo *echo = context;
    struct epoll_event events[MAX_EVENTS];
    for (int count = 0; count > 0 || !echo->stopping;) {
        count = epoll_wait(echo->epoll, events, MAX_EVENTS, STOP_CHECK_MS);
        for (int i = 0; i < count; i++) {
            int fd = events[i].data.fd;
            if (fd == echo->fd) {
                add_to_epoll(echo, accept4(fd, NULL, NULL, SOCK_CLOEXEC));
                continue;
            }
            ssize_t received = recv(fd, echo->bytes, sizeof echo->bytes, 0);
            if (received <= 0 || send(fd, echo->bytes, (size_t)received, MSG_NOSIGNAL) != received)
                close(fd);
        }
    }
    return NULL;
}

static void flush_connection(struct forwarder_connection *connection) {
    if (connection->output_length > 0)
        send(connection->fd, connection->output, connection->output_length, MSG_NOSIGNAL);
    connection->output_length = 0;
}

/* Reads from `from` and queues each complete frame for its receiver. Returns the number of frames. */
static size_t forward_frames(struct echo *echo, struct forwarder_connection *from) {
    ssize_t received = recv(from->fd, from->input + from->input_length, sizeof from->input - from->input_length, 0);
    if (received <= 0) {
        epoll_ctl(echo->epoll, EPOLL_CTL_DEL, from->fd, NULL);
        return 0;
    }
    const uint8_t *frame = from->input, *end = frame + from->input_length + received;
    size_t frame_count = 0;
    for (size_t size; end - frame >= FORWARDER_HEADER_BYTES; frame += size, frame_count++) {
        size = MAX(load_be16(frame + FORWARDER_LENGTH_OFFSET), FORWARDER_HEADER_BYTES);
        if (size > (size_t)(end - frame))
            break;
        struct forwarder_connection **to =
            &echo->by_index[load_be16(frame + FORWARDER_RECEIVER_OFFSET) % FORWARDER_MAX_CONNECTIONS];
        if (*to == NULL)
            *to = from;
        if ((*to)->output_length + size > sizeof(*to)->output)
            flush_connection(*to);
        memcpy((*to)->output + (*to)->output_length, frame, size);
        (*to)->output_length += size;
    }
    from->input_length = (size_t)(end - frame);
    memmove(from->input, frame, from->input_length);
    return frame_count;
}

static void *serve_forwarder(void *context) {
    struct echo *echo = context;
    struct epoll_event events[FORWARDER_MAX_CONNECTIONS + 1];
    struct batching batching = {0};
    size_t accepted = 0;
    prctl(PR_SET_TIMERSLACK, 1);
    while (!echo->stopping) {
        int count = epoll_wait(echo->epoll, events, COUNT_OF(events), STOP_CHECK_MS);
        uint64_t start_ns = clock_monotonic_ns(), frame_count = 0;
        for (int i = 0; i < count; i++) {
            for (size_t s = 0; s < accepted; s++)
                if (echo->connections[s].fd == events[i].data.fd)
                    frame_count += forward_frames(echo, &echo->connections[s]);
            if (events[i].data.fd == echo->fd && accepted < FORWARDER_MAX_CONNECTIONS)
                add_to_epoll(echo, echo->connections[accepted++].fd = accept4(echo->fd, NULL, NULL, SOCK_CLOEXEC));
        }
        for (size_t s = 0; s < accepted; s++)
            flush_connection(&echo->connections[s]);
        batching_sleep(batching_compute_pause_ns(&batching, frame_count, start_ns, clock_monotonic_ns(),
                                                 BATCHING_DEFAULT_WAIT_US * UINT64_C(1000)));
    }
    while (accepted > 0)
        close(echo->connections[--accepted].fd);
    return NULL;
}

static void *serve_udp(void *context) {
    struct echo *echo = context;
    struct mmsghdr datagrams[BATCH_SIZE];
    struct iovec iovecs[BATCH_SIZE];
    struct sockaddr_in sources[BATCH_SIZE];
    for (size_t i = 0; i < BATCH_SIZE; i++) {
        iovecs[i] = (struct iovec){echo->bytes + i * DATAGRAM_BYTES, DATAGRAM_BYTES};
        datagrams[i].msg_hdr = (struct msghdr){&sources[i], sizeof sources[i], &iovecs[i], .msg_iovlen = 1};
    }
    while (!echo->stopping) {
        int count = recvmmsg(echo->fd, datagrams, BATCH_SIZE, MSG_WAITFORONE, NULL);
        for (int i = 0; i < count; i++)
            iovecs[i].iov_len = datagrams[i].msg_len;
        if (count > 0)
            sendmmsg(echo->fd, datagrams, (unsigned)count, 0);
        for (int i = 0; i < count; i++)
            iovecs[i].iov_len = DATAGRAM_BYTES;
    }
    return NULL;
}

static bool configure_socket(struct echo *echo, bool udp) {
    if (udp) {
        const struct timeval timeout = {.tv_usec = STOP_CHECK_MS * 1000};
        setsockopt(echo->fd, SOL_SOCKET, SO_RCVBUF, &(int){RECEIVE_BUFFER_BYTES}, sizeof(int));
        return setsockopt(echo->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0;
    }
    setsockopt(echo->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (listen(echo->fd, SOMAXCONN) != 0)
        return false;
    add_to_epoll(echo, echo->fd);
    return true;
}

static void free_echo(struct echo *echo) {
    close(echo->fd);
    close(echo->epoll);
    free(echo);
}

struct echo *echo_start(enum echo_kind kind, const cpu_set_t *cpus, union netaddr *address, struct error *error) {
    static void *(*const servers[])(void *) = {
        [ECHO_TCP] = serve_tcp, [ECHO_UDP] = serve_udp, [ECHO_FORWARDER] = serve_forwarder};
    bool udp = kind == ECHO_UDP;
    struct echo *echo = exit_if_null(calloc(1, sizeof *echo));
    echo->epoll = epoll_create1(EPOLL_CLOEXEC);
    echo->fd = echo_bind_loopback(udp ? SOCK_DGRAM : SOCK_STREAM, address);
    bool ready = echo->epoll >= 0 && echo->fd >= 0 && configure_socket(echo, udp);
    int error_number = ready ? pthread_create(&echo->thread, NULL, servers[kind], echo) : errno;
    if (!ready || error_number != 0) {
        error_format(error, "cannot start an echo server: %s", strerror(error_number));
        free_echo(echo);
        return NULL;
    }
    if (CPU_COUNT(cpus) > 0)
        pthread_setaffinity_np(echo->thread, sizeof *cpus, cpus);
    return echo;
}

void echo_stop(struct echo *echo) {
    if (echo == NULL)
        return;
    echo->stopping = true;
    pthread_join(echo->thread, NULL);
    free_echo(echo);
}

double echo_get_cpu_seconds(const struct echo *echo) {
    clockid_t clock;
    pthread_getcpuclockid(echo->thread, &clock);
    return (double)clock_read_ns(clock) / 1e9;
}

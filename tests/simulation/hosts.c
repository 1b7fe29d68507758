#include "tests/simulation/hosts.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/list.h"
#include "common/testing.h"
#include "tests/simulation/simulator.h"

enum { CHUNK_BYTES = 16384, BUFFER_MS = 2000, FIRST_SOURCE_PORT = 20000 };

/* A datagram, or a segment of a TCP stream. An empty chunk marks the end of the stream. */
struct chunk {
    struct list list_node;
    uint64_t due_ms;
    size_t length, sent_bytes;
    uint8_t bytes[];
};

/* One direction of a connection: the chunks in flight. */
struct channel {
    struct list chunks;
    uint64_t busy_until_us;
    bool ended;
};

/* One socket of a host. It outlives the host's client for as long as it has data in flight. */
struct host_socket {
    struct list list_node;
    struct host *host;
    int host_fd, relay_fd; /* relay_fd is -1 for UDP */
    uint16_t source_port;
    struct channel up, down;
};

struct host hosts[HOST_COUNT];
static struct list connections;
static struct host *current_host;
static uint16_t last_source_port;

/* ---- Wrapped library calls ---- */

uint64_t __wrap_uv_hrtime(void) {
    return sim.now_ms * 1000000;
}

static struct host *find_timer_host(const uv_timer_t *timer) {
    for (struct host *host = hosts; host < hosts + HOST_COUNT; host++)
        if (host->client != NULL && host->client == timer->data)
            return host;
    return NULL;
}

int __real_uv_timer_start(uv_timer_t *timer, uv_timer_cb callback, uint64_t timeout_ms, uint64_t repeat_ms);
int __real_uv_timer_stop(uv_timer_t *timer);

int __wrap_uv_timer_start(uv_timer_t *timer, uv_timer_cb callback, uint64_t timeout_ms, uint64_t repeat_ms) {
    struct host *host = find_timer_host(timer);
    if (host == NULL)
        return __real_uv_timer_start(timer, callback, timeout_ms, repeat_ms);
    host->timer = timer;
    host->timer_callback = callback;
    host->timer_deadline_ms = sim.now_ms + timeout_ms;
    return 0;
}

int __wrap_uv_timer_stop(uv_timer_t *timer) {
    struct host *host = find_timer_host(timer);
    if (host != NULL)
        host->timer_deadline_ms = UINT64_MAX;
    return __real_uv_timer_stop(timer);
}

/* Replaces the library's socket `fd` with one end of a socket pair. */
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length) {
    (void)address, (void)length;
    int type, pair[2];
    assert_int_equal(getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}), 0);
    assert_int_equal(socketpair(AF_UNIX, (type == SOCK_STREAM ? type : SOCK_SEQPACKET) | SOCK_NONBLOCK, 0, pair), 0);
    assert_int_equal(dup2(pair[0], fd), fd);
    close(pair[0]);
    struct host_socket *connection = malloc(sizeof *connection);
    *connection = (struct host_socket){
        .host = current_host,
        .host_fd = pair[1],
        .relay_fd = type == SOCK_STREAM ? sim_open_tcp_connection((size_t)(current_host - hosts)) : -1,
        .source_port = ++last_source_port};
    list_init(&connection->list_node);
    list_init(&connection->up.chunks);
    list_init(&connection->down.chunks);
    list_append(&connections, &connection->list_node);
    return 0;
}

/* ---- The links ---- */

static bool has_capacity(const struct channel *channel) {
    return !channel->ended && channel->busy_until_us < (sim.now_ms + BUFFER_MS) * 1000;
}

static void enqueue_chunk(struct host_socket *connection, struct channel *channel, const uint8_t *bytes,
                          size_t length) {
    struct chunk *chunk = malloc(sizeof *chunk + length);
    channel->busy_until_us =
        MAX(channel->busy_until_us, sim.now_ms * 1000) + length * 1000000 / connection->host->link.bytes_per_second;
    channel->ended = length == 0;
    *chunk =
        (struct chunk){.due_ms = channel->busy_until_us / 1000 + connection->host->link.delay_ms, .length = length};
    memcpy(chunk->bytes, bytes, length);
    list_init(&chunk->list_node);
    list_append(&channel->chunks, &chunk->list_node);
    *(channel == &connection->up ? &connection->host->bytes_up : &connection->host->bytes_down) += length;
}

static void fill_channel(struct host_socket *connection, struct channel *channel, int fd) {
    uint8_t bytes[CHUNK_BYTES];
    size_t max_length =
        connection->relay_fd < 0 ? sizeof bytes : MIN(sizeof bytes, connection->host->link.bytes_per_second / 4);
    for (ssize_t byte_count;
         has_capacity(channel) && ((byte_count = recv(fd, bytes, max_length, 0)) >= 0 || errno != EAGAIN);) {
        enqueue_chunk(connection, channel, bytes, (size_t)MAX(byte_count, 0));
        connection->host->has_input = true; /* or the socket became writable */
    }
}

static void drain_channel(struct host_socket *connection, struct channel *channel, int fd) {
    while (!list_is_empty(&channel->chunks)) {
        struct chunk *chunk = CONTAINER_OF(channel->chunks.next, struct chunk, list_node);
        if (chunk->due_ms > sim.now_ms)
            return;
        connection->host->has_input |= channel == &connection->down;
        if (fd < 0) {
            sim_send_datagram(connection->source_port, chunk->bytes, chunk->length);
        } else if (chunk->length == 0) {
            shutdown(fd, SHUT_WR);
        } else {
            ssize_t sent = send(fd, chunk->bytes + chunk->sent_bytes, chunk->length - chunk->sent_bytes, MSG_NOSIGNAL);
            chunk->sent_bytes += (size_t)MAX(sent, 0);
            if (connection->relay_fd >= 0 && chunk->sent_bytes < chunk->length && (sent >= 0 || errno == EAGAIN))
                return;
        }
        free(CONTAINER_OF(list_pop_front(&channel->chunks), struct chunk, list_node));
    }
}

static void on_datagram(uint16_t port, const uint8_t *bytes, size_t length) {
    LIST_FOR_EACH (node, &connections) {
        struct host_socket *connection = CONTAINER_OF(node, struct host_socket, list_node);
        if (connection->source_port == port && has_capacity(&connection->down))
            enqueue_chunk(connection, &connection->down, bytes, length);
    }
}

static void clear_channel(struct channel *channel) {
    while (!list_is_empty(&channel->chunks))
        free(CONTAINER_OF(list_pop_front(&channel->chunks), struct chunk, list_node));
}

static void remove_connection(struct host_socket *connection) {
    clear_channel(&connection->up);
    clear_channel(&connection->down);
    close(connection->host_fd);
    if (connection->relay_fd >= 0)
        close(connection->relay_fd);
    connection->host->has_input = true;
    list_remove(&connection->list_node);
    free(connection);
}

static void forward_data(struct host_socket *connection) {
    fill_channel(connection, &connection->up, connection->host_fd);
    drain_channel(connection, &connection->up, connection->relay_fd);
    if (connection->relay_fd >= 0)
        fill_channel(connection, &connection->down, connection->relay_fd);
    drain_channel(connection, &connection->down, connection->host_fd);
    if (connection->up.ended && list_is_empty(&connection->up.chunks) &&
        (connection->relay_fd < 0 || connection->down.ended))
        remove_connection(connection);
}

void host_break_link(const struct host *host) {
    for (struct list *node = connections.next; node != &connections;) {
        struct host_socket *connection = CONTAINER_OF(node, struct host_socket, list_node);
        node = node->next;
        if (connection->host == host && (connection->relay_fd >= 0 || host->client == NULL)) {
            remove_connection(connection);
        } else if (connection->host == host) {
            clear_channel(&connection->up);
            clear_channel(&connection->down);
        }
    }
}

/* ---- The hosts ---- */

void hosts_open(void) {
    list_init(&connections);
    last_source_port = FIRST_SOURCE_PORT;
    sim.on_datagram = on_datagram;
    for (size_t i = 0; i < HOST_COUNT; i++) {
        char name[8];
        snprintf(name, sizeof name, "h%zu", i);
        hosts[i] = (struct host){.link = {0, UINT32_MAX}};
        sim_enroll(name, &hosts[i].profile.profile);
    }
}

void hosts_close(void) {
    for (struct host *host = hosts; host < hosts + HOST_COUNT; host++) {
        host_kill(host);
        host_break_link(host);
    }
    sim.on_datagram = NULL;
}

void host_create_client(struct host *host, throng_handler *handler) {
    host->timer_deadline_ms = UINT64_MAX;
    assert_int_equal(throng_new(NULL, &host->profile, handler, host, &host->client), THRONG_OK);
}

void host_kill(struct host *host) {
    throng_free(host->client);
    host->client = NULL;
}

void hosts_crash_relay(void) {
    for (const struct host *host = hosts; host < hosts + HOST_COUNT; host++)
        host_break_link(host);
    sim_restart_relay();
}

static bool is_readable(const struct host *host) {
    return poll(&(struct pollfd){.fd = throng_fd(host->client), .events = POLLIN}, 1, 0) > 0;
}

void hosts_run_iteration(uint64_t elapsed_ms) {
    sim_run_iteration(elapsed_ms);
    for (struct list *node = connections.next; node != &connections;) {
        struct host_socket *connection = CONTAINER_OF(node, struct host_socket, list_node);
        node = node->next;
        forward_data(connection);
    }
    for (current_host = hosts; current_host < hosts + HOST_COUNT; current_host++) {
        if (current_host->client == NULL || (!current_host->has_input && sim.now_ms < current_host->timer_deadline_ms))
            continue;
        if (sim.now_ms >= current_host->timer_deadline_ms) {
            current_host->timer_deadline_ms = UINT64_MAX;
            current_host->timer_callback(current_host->timer);
        }
        throng_process(current_host->client);
        current_host->has_input = is_readable(current_host);
    }
}

#include "server/admin/control_proxy.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/admin/control.h"

enum { MAX_REQUESTS_PER_DIRECTION = 4 }; /* so that peers cannot occupy every control connection */

/* One proxied request. On the origin node `pipe` leads to the command; on the target node, to its own control
 * socket. */
struct proxy_request {
    struct list link;
    struct control_proxy *proxy;
    uv_pipe_t pipe;
    uv_write_t write;
    uint32_t peer_id, token;
    bool is_origin;
    struct control_message *chunk; /* being written to the command, or being read */
};

static struct control_message *alloc_message(size_t capacity) {
    return calloc(1, sizeof(struct control_message) + capacity);
}

static void send_signal(struct control_proxy *proxy, uint32_t peer_id, uint32_t token, enum control_signal signal,
                        const char *text) {
    struct control_message *message = alloc_message(strlen(text));
    if (message == NULL)
        return;
    *message =
        (struct control_message){.peering_id = peer_id, .token = token, .signal = signal, .length = strlen(text)};
    memcpy(message->bytes, text, message->length);
    cluster_send_control(proxy->node->cluster, CLUSTER_CHANNEL_COMMANDS, message);
}

static void on_closed(uv_handle_t *handle) {
    struct proxy_request *proxied = handle->data;
    free(proxied->chunk);
    free(proxied);
}

static void close_request(struct proxy_request *proxied) {
    list_remove(&proxied->link);
    uv_close((uv_handle_t *)&proxied->pipe, on_closed);
}

/* Notifies the peer that `proxied` has ended, and closes it. */
static void finish_request(struct proxy_request *proxied) {
    send_signal(proxied->proxy, proxied->peer_id, proxied->token, proxied->is_origin ? CONTROL_CANCEL : CONTROL_END,
                "");
    close_request(proxied);
}

/* Creates a request that owns `fd`, which may be -1. Returns NULL, closing `fd`, at the request limit or on any
 * failure. */
static struct proxy_request *open_request(struct control_proxy *proxy, int fd, bool is_origin, uint32_t peer_id,
                                          uint32_t token) {
    unsigned count = 0;
    LIST_FOR_EACH (link, &proxy->requests)
        count += CONTAINER_OF(link, struct proxy_request, link)->is_origin == is_origin;
    struct proxy_request *proxied = fd >= 0 && count < MAX_REQUESTS_PER_DIRECTION ? malloc(sizeof *proxied) : NULL;
    if (proxied == NULL) {
        if (fd >= 0)
            close(fd);
        return NULL;
    }
    *proxied = (struct proxy_request){.proxy = proxy, .peer_id = peer_id, .token = token, .is_origin = is_origin};
    list_init(&proxied->link);
    list_append(&proxy->requests, &proxied->link);
    uv_pipe_init(proxy->receiver.loop, &proxied->pipe, 0);
    proxied->pipe.data = proxied;
    if (uv_pipe_open(&proxied->pipe, fd) == 0)
        return proxied;
    close(fd);
    close_request(proxied);
    return NULL;
}

/* ---- On the origin node ---- */

bool control_proxy_forward(struct control_proxy *proxy, const char *request, int client_fd) {
    static const char prefix[] = "on ";
    if (proxy->node == NULL || strncmp(request, prefix, sizeof prefix - 1) != 0)
        return false;
    char *rest;
    uint32_t peer_id = (uint32_t)strtoul(request + sizeof prefix - 1, &rest, 10), token = ++proxy->last_token;
    if (open_request(proxy, fcntl(client_fd, F_DUPFD_CLOEXEC, 0), true, peer_id, token) != NULL)
        send_signal(proxy, peer_id, token, CONTROL_OPEN, rest + strspn(rest, " "));
    return true;
}

static void on_written(uv_write_t *write, int status) {
    struct proxy_request *proxied = write->handle->data;
    free(proxied->chunk);
    proxied->chunk = NULL;
    if (uv_is_closing((uv_handle_t *)&proxied->pipe))
        return;
    if (status == 0)
        send_signal(proxied->proxy, proxied->peer_id, proxied->token, CONTROL_NEXT_CHUNK, "");
    else
        finish_request(proxied);
}

static void write_chunk(struct proxy_request *proxied, struct control_message *chunk) {
    proxied->chunk = chunk;
    uv_buf_t buffer = {(char *)chunk->bytes, chunk->length};
    if (uv_write(&proxied->write, (uv_stream_t *)&proxied->pipe, &buffer, 1, on_written) != 0)
        finish_request(proxied);
}

/* ---- On the target node ---- */

static void on_alloc(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
    (void)suggested;
    struct proxy_request *proxied = handle->data;
    if (proxied->chunk == NULL)
        proxied->chunk = alloc_message(CONTROL_CHUNK_BYTES);
    *buffer = proxied->chunk != NULL ? (uv_buf_t){(char *)proxied->chunk->bytes, CONTROL_CHUNK_BYTES} : (uv_buf_t){0};
}

static void on_read(uv_stream_t *stream, ssize_t bytes_read, const uv_buf_t *buffer) {
    (void)buffer;
    struct proxy_request *proxied = stream->data;
    if (bytes_read < 0)
        finish_request(proxied);
    if (bytes_read <= 0)
        return;
    uv_read_stop(stream);
    *proxied->chunk = (struct control_message){
        .peering_id = proxied->peer_id, .token = proxied->token, .signal = CONTROL_CHUNK, .length = (size_t)bytes_read};
    cluster_send_control(proxied->proxy->node->cluster, CLUSTER_CHANNEL_COMMANDS, proxied->chunk);
    proxied->chunk = NULL;
}

static bool is_read_only_request(const struct control_message *request) {
    static const char *const allowed[] = {"node", "sessions", "events", "last-seen"};
    const uint8_t *space = memchr(request->bytes, ' ', request->length);
    size_t length = space != NULL ? (size_t)(space - request->bytes) : request->length;
    for (size_t i = 0; i < COUNT_OF(allowed); i++)
        if (length == strlen(allowed[i]) && memcmp(request->bytes, allowed[i], length) == 0)
            return true;
    return false;
}

/* Connects without blocking, since this same thread accepts on the control socket. */
static bool connect_nonblocking(int fd, const struct sockaddr_un *address) {
    return fcntl(fd, F_SETFL, O_NONBLOCK) == 0 && connect(fd, (const struct sockaddr *)address, sizeof *address) == 0;
}

static void serve_remote_request(struct control_proxy *proxy, const struct control_message *request) {
    int fd = is_read_only_request(request) ? control_open_socket(proxy->node->directory, connect_nonblocking) : -1;
    struct proxy_request *proxied = open_request(proxy, fd, false, request->peering_id, request->token);
    if (proxied == NULL) {
        send_signal(proxy, request->peering_id, request->token, CONTROL_END, "");
        return;
    }
    uv_stream_t *stream = (uv_stream_t *)&proxied->pipe;
    const uv_buf_t line[] = {{(char *)request->bytes, request->length}, {"\n", 1}};
    if (uv_try_write(stream, line, COUNT_OF(line)) <= 0 || uv_read_start(stream, on_alloc, on_read) != 0)
        finish_request(proxied);
}

/* ---- On both nodes ---- */

/* Dispatches `message` to its request. Returns whether it took ownership of `message`. */
static bool handle_message(struct control_proxy *proxy, struct control_message *message) {
    if (message->signal == CONTROL_OPEN) {
        serve_remote_request(proxy, message);
        return false;
    }
    bool is_for_origin = message->signal == CONTROL_CHUNK || message->signal == CONTROL_END;
    for (struct list *link = proxy->requests.next; link != &proxy->requests;) {
        struct proxy_request *proxied = CONTAINER_OF(link, struct proxy_request, link);
        link = link->next;
        if (proxied->peer_id != message->peering_id ||
            (message->signal != CONTROL_NODE_LOST &&
             (proxied->is_origin != is_for_origin || proxied->token != message->token)))
            continue;
        if (message->signal == CONTROL_CHUNK && proxied->chunk == NULL) {
            write_chunk(proxied, message);
            return true;
        }
        if (message->signal == CONTROL_NEXT_CHUNK)
            uv_read_start((uv_stream_t *)&proxied->pipe, on_alloc, on_read);
        else
            close_request(proxied);
    }
    return false;
}

static void on_messages(uv_async_t *async) {
    struct control_proxy *proxy = async->data;
    for (struct control_message *message;
         (message = cluster_receive_control(proxy->node->cluster, CLUSTER_CHANNEL_COMMANDS)) != NULL;)
        if (!handle_message(proxy, message))
            free(message);
}

json_t *control_proxy_describe_node(struct node *node) {
    char name[HOST_NAME_MAX + NETADDR_TEXT_MAX], host[HOST_NAME_MAX + 1] = "";
    union netaddr address = relay_get_addresses(node->relay)->items[0];
    if (netaddr_is_wildcard(&address) && gethostname(host, sizeof host) == 0)
        snprintf(name, sizeof name, "%s:%u", host, netaddr_get_port(&address));
    else
        netaddr_format(&address, name);
    uint32_t peer_ids[CLUSTER_MAX_PEERS];
    size_t count = node->cluster != NULL ? cluster_list_peers(node->cluster, peer_ids) : 0;
    json_t *peers = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(peers, json_integer(peer_ids[i]));
    return json_pack("{s:b, s:s, s:I, s:o}", "done", true, "name", name, "run", (json_int_t)node->started_us, "others",
                     peers);
}

void control_proxy_start(struct control_proxy *proxy, uv_loop_t *loop, struct node *node) {
    if (node->cluster == NULL || uv_async_init(loop, &proxy->receiver, on_messages) != 0)
        return;
    proxy->node = node;
    proxy->receiver.data = proxy;
    list_init(&proxy->requests);
    cluster_listen_for_control(node->cluster, CLUSTER_CHANNEL_COMMANDS, &proxy->receiver);
}

void control_proxy_stop(struct control_proxy *proxy) {
    if (proxy->node == NULL)
        return;
    cluster_listen_for_control(proxy->node->cluster, CLUSTER_CHANNEL_COMMANDS, NULL);
    while (!list_is_empty(&proxy->requests))
        finish_request(CONTAINER_OF(list_pop_front(&proxy->requests), struct proxy_request, link));
    uv_close((uv_handle_t *)&proxy->receiver, NULL);
    proxy->node = NULL;
}

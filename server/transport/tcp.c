#include "server/transport/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "server/transport/progress.h"
#include "server/transport/proxy_protocol.h"

enum {
    READ_BYTES = 128 << 10,
    MAX_READS_PER_FLUSH = 512, /* then flush, which writes the resulting output and frees its buffers */
    MAX_EPOLL_EVENTS = 1024,
    MAX_WRITE_BLOCKS = 32,
};
static_assert(READ_BYTES + FRAME_MAX_BYTES <= TRANSPORT_INPUT_BYTES,
              "the input buffer must fit one read after the longest partial frame");

uint8_t *tcp_reserve(struct transport *transport, struct tcp_connection *connection, size_t size,
                     enum alloc_priority priority) {
    tcp_connection_mark_dirty(transport, connection);
    return block_queue_reserve(&connection->queue, &transport->context->pool, size,
                               connection->queue.bytes < BLOCK_LARGE_BYTES ? ALLOC_ESSENTIAL : priority);
}

static struct tcp_connection *get_connection(const struct transport *transport, uint32_t index) {
    return index != TABLE_NONE ? table_get_slot(&transport->links, index) : NULL;
}

/* Moves `connection` to the list for `pause`. PAUSE_NONE has no list. */
static void set_pause_reason(struct transport *transport, struct tcp_connection *connection, enum pause_reason pause) {
    if (connection->pause_reason != PAUSE_NONE) {
        struct tcp_connection *previous = get_connection(transport, connection->previous_paused);
        *(previous != NULL ? &previous->next_paused : &transport->paused_heads[connection->pause_reason]) =
            connection->next_paused;
        if (connection->next_paused != TABLE_NONE)
            get_connection(transport, connection->next_paused)->previous_paused = connection->previous_paused;
    }
    connection->pause_reason = pause & 7;
    if (pause == PAUSE_NONE)
        return;
    connection->previous_paused = TABLE_NONE;
    connection->next_paused = transport->paused_heads[pause];
    if (connection->next_paused != TABLE_NONE)
        get_connection(transport, connection->next_paused)->previous_paused = connection->index;
    transport->paused_heads[pause] = connection->index;
}

static void pause_reading(struct transport *transport, struct tcp_connection *connection, enum pause_reason pause) {
    set_pause_reason(transport, connection, pause);
    tcp_connection_mark_dirty(transport, connection);
}

/* Unpauses and returns the first connection in the list for `pause`, or returns NULL if the list is empty. */
static struct tcp_connection *resume_next_connection(struct transport *transport, enum pause_reason pause) {
    struct tcp_connection *connection = get_connection(transport, transport->paused_heads[pause]);
    if (connection != NULL) {
        set_pause_reason(transport, connection, PAUSE_NONE);
        tcp_connection_mark_dirty(transport, connection);
        if (pause != PAUSE_ENDING) /* session_finish_tcp_link still needs the time of the last record */
            connection->link.last_received_tick =
                transport_get_tick(transport); /* time spent paused is not the client's idle time */
    }
    return connection;
}

void transport_resume(struct transport *transport, enum pause_reason pause) {
    while (resume_next_connection(transport, pause) != NULL) {
    }
}

void tcp_connection_end(struct transport *transport, struct link *link, Wire__Reason reason) {
    if (link->ending)
        return;
    link->ending = true;
    link_get_connection(link)->end_reason = (uint8_t)reason;
    pause_reading(transport, link_get_connection(link), PAUSE_ENDING);
}

void tcp_connection_abort(struct transport *transport, struct link *link, Wire__Reason reason) {
    link_get_connection(link)->is_aborted = true;
    transport->aborted_bytes += tcp_connection_get_charged_bytes(link);
    tcp_connection_end(transport, link, reason);
    tcp_connection_mark_dirty(transport, link_get_connection(link));
}

void tcp_connection_send_unsealed(struct transport *transport, struct link *link, const uint8_t *frame, size_t size) {
    uint8_t *destination = tcp_reserve(transport, link_get_connection(link), size, ALLOC_ESSENTIAL);
    if (destination != NULL)
        memcpy(destination, frame, size);
    else
        tcp_connection_end(transport, link, WIRE__REASON__MEMORY_FULL);
}

static void free_partial_frame(struct transport *transport, struct tcp_connection *connection) {
    if (connection->partial_frame != NULL)
        buffer_pool_release(&transport->context->pool, connection->partial_frame);
    connection->partial_frame = NULL;
}

struct link *transport_dequeue_ending_link(struct transport *transport) {
    struct tcp_connection *connection = resume_next_connection(transport, PAUSE_ENDING);
    if (connection == NULL)
        return NULL;
    free_partial_frame(transport, connection);
    connection->state = CONNECTION_FLUSHING;
    backlog_begin_closing(transport, connection);
    return &connection->link;
}

/* Releases the links of connections whose sockets were closed in an earlier loop iteration. */
static void on_release_idle(uv_idle_t *idle) {
    struct transport *transport = CONTAINER_OF(idle, struct transport, release_idle);
    for (struct tcp_connection *connection;
         (connection = get_connection(transport, transport->paused_heads[PAUSE_CLOSING])) != NULL;) {
        if (connection->is_dirty) /* wait until a flush has removed it from the dirty list */
            return;
        set_pause_reason(transport, connection, PAUSE_NONE);
        connection->state = CONNECTION_CLOSED;
        link_release(transport, connection->index);
    }
    uv_idle_stop(idle);
}

/* Registers `events` for the socket. With no events the socket is removed from the epoll set, because epoll reports
 * errors and hang-ups regardless of the mask. Returns false if epoll_ctl fails. */
static bool set_epoll_events(const struct transport *transport, struct tcp_connection *connection, uint8_t events) {
    int operation = events == 0 ? EPOLL_CTL_DEL : connection->epoll_events == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
    if (events != connection->epoll_events && epoll_ctl(transport->epoll_fd, operation, connection->fd,
                                                        &(struct epoll_event){events, {.ptr = connection}}) != 0)
        return false;
    connection->epoll_events = events;
    return true;
}

/* Closes the socket and discards the send queue. The connection's own session must already have ended. */
static void close_socket(struct transport *transport, struct tcp_connection *connection) {
    if (connection->queue.bytes > 0 || connection->is_aborted) /* reset, so that the kernel frees its send buffer too */
        setsockopt(connection->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    backlog_end_closing(transport, connection);
    transport->context->stats.bytes_discarded += connection->queue.bytes;
    block_queue_consume(&connection->queue, &transport->context->pool, connection->queue.bytes);
    connection->state = CONNECTION_CLOSING;
    set_pause_reason(transport, connection, PAUSE_CLOSING);
    uv_idle_start(&transport->release_idle, on_release_idle);
    set_epoll_events(transport, connection, 0);
    close(connection->fd);
    transport->connection_count--;
}

static bool has_ended_with_socket_open(const struct tcp_connection *connection) {
    return connection->state == CONNECTION_FLUSHING || connection->state == CONNECTION_LINGERING;
}

void transport_close_ended(struct transport *transport) {
    for (uint32_t index = 0; (index = table_find_next(&transport->links, index)) != TABLE_NONE; index++) {
        struct link *link = transport_get_link(transport, index);
        if (link->tcp && has_ended_with_socket_open(link_get_connection(link)))
            close_socket(transport, link_get_connection(link));
    }
}

void tcp_check_connection(struct transport *transport, struct tcp_connection *connection) {
    if (has_ended_with_socket_open(connection) && progress_may_close(transport, connection))
        close_socket(transport, connection);
    else if (!connection->link.ending && !(connection->epoll_events & EPOLLIN))
        tcp_connection_mark_dirty(transport, connection); /* the budget may allow reading again */
}

/* Replaces the buffered partial frame with a copy of `bytes`. Ends the link if out of memory. */
static void save_partial_frame(struct transport *transport, struct tcp_connection *connection, const uint8_t *bytes,
                               size_t size) {
    free_partial_frame(transport, connection);
    if (size == 0 || connection->link.ending)
        return;
    connection->partial_frame = buffer_pool_acquire(
        &transport->context->pool, size,
        size > BLOCK_SMALL_BYTES ? backlog_get_frame_priority(transport, connection) : ALLOC_ESSENTIAL);
    if (connection->partial_frame == NULL) {
        transport->handlers->on_tcp_end(transport, &connection->link, WIRE__REASON__MEMORY_FULL);
        return;
    }
    memcpy(connection->partial_frame->bytes, bytes, size);
    connection->partial_frame->end = (uint32_t)size;
    connection->partial_frame->read_ns = context_now_ms(transport->context) * 1000000;
}

/* Checks the start of the connection for a PROXY protocol header, and ends the link if it is rejected. Returns the
 * length of an accepted header, or 0. */
static size_t consume_proxy_header(struct transport *transport, struct tcp_connection *connection, const uint8_t *bytes,
                                   size_t size) {
    size_t length = 0;
    enum proxy_check_result result =
        proxy_check_header(context_get_settings(transport->context), &connection->link, bytes, size, &length);
    connection->proxy_header_checked = result == PROXY_CHECK_ACCEPTED;
    if (result == PROXY_CHECK_REJECTED)
        transport->handlers->on_tcp_end(transport, &connection->link, WIRE__REASON__PROXY_HEADER);
    return length;
}

/* Reads once from the socket, passes the complete frames to the handler, and buffers the remainder. */
static void read_frames(struct transport *transport, struct tcp_connection *connection) {
    size_t buffered_bytes = connection->partial_frame != NULL ? connection->partial_frame->end : 0;
    if (transport->input_used + buffered_bytes + READ_BYTES > TRANSPORT_INPUT_BYTES ||
        ++transport->read_count > MAX_READS_PER_FLUSH)
        transport->handlers->flush(transport);
    if (connection->link.ending)
        return;
    context_record_read_time(transport->context);
    uint8_t *bytes = transport->input + transport->input_used;
    ssize_t received_bytes = recv(connection->fd, bytes + buffered_bytes, READ_BYTES, 0);
    if (received_bytes < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (received_bytes <= 0) {
        transport->handlers->on_tcp_end(transport, &connection->link,
                                        buffered_bytes > 0 ? WIRE__REASON__CUT_SHORT : WIRE__REASON__GOODBYE);
        return;
    }
    if (buffered_bytes > 0)
        memcpy(bytes, connection->partial_frame->bytes, buffered_bytes);
    transport->context->stats.bytes_received += (size_t)received_bytes;
    size_t size = buffered_bytes + (size_t)received_bytes;
    size_t consumed_bytes =
        UNLIKELY(!connection->proxy_header_checked) ? consume_proxy_header(transport, connection, bytes, size) : 0;
    if (connection->proxy_header_checked)
        consumed_bytes += transport->handlers->on_tcp_data(transport, &connection->link, bytes + consumed_bytes,
                                                           size - consumed_bytes);
    transport->input_used += consumed_bytes;
    if (consumed_bytes > 0 || buffered_bytes == 0)
        connection->partial_frame_tick = transport_get_tick(transport);
    save_partial_frame(transport, connection, bytes + consumed_bytes, size - consumed_bytes);
    if (connection->partial_frame != NULL || connection->charged_blocks > 0)
        tcp_connection_mark_dirty(transport, connection);
}

/* Reads and discards input from an ended connection, to detect when the client closes it. */
static void discard_input(struct transport *transport, struct tcp_connection *connection) {
    ssize_t received_bytes = recv(connection->fd, transport->input + transport->input_used,
                                  TRANSPORT_INPUT_BYTES - transport->input_used, MSG_TRUNC);
    if (received_bytes > 0 || (received_bytes < 0 && (errno == EAGAIN || errno == EINTR)))
        return;
    if (received_bytes < 0 || connection->state == CONNECTION_LINGERING)
        close_socket(transport, connection);
    else
        connection->input_closed = true;
}

static void handle_epoll_event(struct transport *transport, struct tcp_connection *connection, uint32_t events) {
    if (connection->state >= CONNECTION_CLOSING)
        return;
    bool failed = events & EPOLLERR; /* reading returns the remaining data and then the error */
    events = (events & EPOLLHUP ? EPOLLIN | EPOLLOUT : events) & connection->epoll_events;
    if (failed || events & EPOLLOUT || connection->state != CONNECTION_OPEN)
        tcp_connection_mark_dirty(transport, connection);
    if (!failed && !(events & EPOLLIN))
        return;
    if (connection->state != CONNECTION_OPEN) {
        transport->handlers->flush(transport);
        if (connection->state < CONNECTION_CLOSING)
            discard_input(transport, connection);
        return;
    }
    if (connection->link.ending)
        return;
    if (transport->context->state != RUN_SERVING) {
        tcp_connection_mark_dirty(transport, connection);
        return;
    }
    enum pause_reason pause = failed ? PAUSE_NONE : transport->handlers->get_pause_reason(transport, &connection->link);
    if (pause != PAUSE_NONE)
        pause_reading(transport, connection, pause);
    else
        read_frames(transport, connection);
}

static void on_epoll_ready(uv_poll_t *poll, int status, int ready) {
    struct transport *transport = CONTAINER_OF(poll, struct transport, poll);
    struct epoll_event events[MAX_EPOLL_EVENTS];
    (void)status, (void)ready;
    int count = epoll_wait(transport->epoll_fd, events, MAX_EPOLL_EVENTS, 0);
    for (int i = 0; i < count; i++)
        handle_epoll_event(transport, events[i].data.ptr, events[i].events);
}

bool tcp_init(struct transport *transport) {
    uv_loop_t *loop = &transport->context->loop;
    uv_idle_init(loop, &transport->release_idle);
    transport->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    return transport->epoll_fd >= 0 && uv_poll_init(loop, &transport->poll, transport->epoll_fd) == 0 &&
           uv_poll_start(&transport->poll, UV_READABLE, on_epoll_ready) == 0;
}

void tcp_destroy(struct transport *transport) {
    if (transport->context != NULL && transport->epoll_fd >= 0)
        close(transport->epoll_fd);
}

/* Polls for output while the send queue is not empty, and for input unless paused or applying backpressure. */
static void update_epoll_events(struct transport *transport, struct tcp_connection *connection) {
    /* Backpressure: responses may use the last of the memory budget, so stop reading requests from a client that does
     * not read the responses. */
    size_t queue_limit = LINK_HEADROOM_BYTES;
    if (connection->queue.bytes > queue_limit && budget_has_headroom(ALLOC_BACKLOG) &&
        (connection->link.ending || !backlog_is_over_share(transport, &connection->link)))
        queue_limit += context_get_settings(transport->context)->max_queue;
    bool should_read = connection->state != CONNECTION_OPEN
                           ? !connection->input_closed
                           : transport->context->state == RUN_SERVING && connection->pause_reason == PAUSE_NONE &&
                                 connection->queue.bytes <= queue_limit;
    uint8_t events = (uint8_t)((should_read ? EPOLLIN : 0) | (connection->queue.bytes > 0 ? EPOLLOUT : 0));
    if (events == connection->epoll_events)
        return;
    if (should_read && !(connection->epoll_events & EPOLLIN))
        connection->partial_frame_tick = transport_get_tick(transport);
    if (!set_epoll_events(transport, connection, events))
        tcp_connection_end(transport, &connection->link, WIRE__REASON__MEMORY_FULL);
}

/* Writes as much of the send queue as the socket accepts. Returns false on a socket error. */
static bool write_send_queue(struct transport *transport, struct tcp_connection *connection) {
    while (connection->queue.bytes > 0) {
        struct iovec iovecs[MAX_WRITE_BLOCKS];
        struct msghdr message = {.msg_iov = iovecs};
        size_t requested_bytes = 0;
        for (struct block *block = connection->queue.head; block != NULL && message.msg_iovlen < MAX_WRITE_BLOCKS;
             block = block->next) {
            iovecs[message.msg_iovlen++] = (struct iovec){block->bytes + block->start, block->end - block->start};
            requested_bytes += block->end - block->start;
        }
        ssize_t written = message.msg_iovlen == 1
                              ? send(connection->fd, iovecs[0].iov_base, requested_bytes, MSG_NOSIGNAL)
                              : sendmsg(connection->fd, &message, MSG_NOSIGNAL);
        if (written < 0)
            return errno == EAGAIN || errno == EINTR;
        transport->context->stats.bytes_sent += (size_t)written;
        block_queue_consume(&connection->queue, &transport->context->pool, (size_t)written);
        if ((size_t)written < requested_bytes)
            break;
    }
    return true;
}

/* Writes the send queue, advances the closing of an ended connection, and updates its charge and epoll events. */
static void write_connection(struct transport *transport, struct tcp_connection *connection) {
    bool socket_ok = write_send_queue(transport, connection);
    if (connection->state == CONNECTION_OPEN) {
        if (!socket_ok)
            tcp_connection_end(transport, &connection->link, WIRE__REASON__GOODBYE);
    } else if (!socket_ok || connection->is_aborted || (connection->queue.bytes == 0 && connection->input_closed)) {
        close_socket(transport, connection);
        return;
    } else if (connection->queue.bytes == 0 && connection->state == CONNECTION_FLUSHING) {
        shutdown(connection->fd, SHUT_WR);
        connection->state = CONNECTION_LINGERING;
    }
    if (connection->queue.bytes > 0 || connection->partial_frame != NULL || connection->charged_blocks > 0)
        backlog_update_charge(transport, connection);
    update_epoll_events(transport, connection);
}

void tcp_write_dirty(struct transport *transport) {
    for (struct tcp_connection *connection; (connection = SLIST_FIRST(&transport->dirty_connections)) != NULL;) {
        SLIST_REMOVE_HEAD(&transport->dirty_connections, dirty_entry);
        connection->is_dirty = false;
        if (connection->state < CONNECTION_CLOSING)
            write_connection(transport, connection);
    }
    transport->aborted_bytes = 0;
}

void tcp_connection_create(struct transport *transport, int fd) {
    union netaddr from;
    uint32_t index = TABLE_NONE;
    /* ALLOC_BACKLOG, not ALLOC_NEW_CLIENT: a full relay still needs the connection to send its refusal. */
    if (transport->context->state == RUN_SERVING && getpeername(fd, &from.any, &(socklen_t){sizeof from}) == 0)
        index = table_alloc_slot(&transport->links, LINK_CLASS_TCP, ALLOC_BACKLOG);
    if (index != TABLE_NONE) {
        struct tcp_connection *connection = table_get_slot(&transport->links, index);
        *connection = (struct tcp_connection){.link = {.ip = netaddr_get_ip(&from),
                                                       .session = TABLE_NONE,
                                                       .port = netaddr_get_port(&from),
                                                       .last_received_tick = transport_get_tick(transport),
                                                       .tcp = true,
                                                       .path_validated = true},
                                              .index = index,
                                              .fd = fd};
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        update_epoll_events(transport, connection);
        return;
    }
    close(fd);
    transport->connection_count--;
}

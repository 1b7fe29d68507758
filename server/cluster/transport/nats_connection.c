/* nats.c runs on our own event loop, so that one thread does all of a connection's I/O: by default it reads and writes
 * one TLS object from two threads. It can still block without a deadline, in a TLS handshake or in a partial TLS
 * record. nats_connection_check_deadline interrupts that from another thread. */
#include "server/cluster/transport/nats_connection.h"

#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <sodium.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/bytes.h"
#include "server/base/log.h"
#include "server/base/timed_wait.h"
#include "server/cluster/transport/nats_options.h"
#include "server/memory/budget.h"

enum {
    MAX_QUEUE_BYTES =
        32 << 20, /* per direction; nats-server stalls publishers when a subscriber's backlog reaches this */
    MESSAGE_MAX_BYTES = 128 << 10,
    IO_BUFFER_BYTES = 256 << 10,
    MIN_CONNECT_TIMEOUT_MS = 1000,
    MIN_IDLE_TIMEOUT_MS = 1500, /* three hello intervals; NATS echoes each hello back to its sender */
    RECONNECT_INITIAL_DELAY_MS = 50,
    RECONNECT_MAX_DELAY_MS = 800,
    STOP_TIMEOUT_MS = 1000,
    INTERRUPT_INTERVAL_MS = 50,
    CONNECT_STEP_COUNT = 3, /* TCP connect, TLS handshake and authentication */
};

#define INTERRUPT_SIGNAL SIGRTMIN

struct message_queue {
    STAILQ_HEAD(, nats_message) list;
    size_t bytes;
};

struct nats_connection {
    natsOptions *options;
    struct nats_servers servers;
    struct nats_subject subjects[NATS_SUBJECT_COUNT];
    uint64_t connect_timeout_ms, idle_timeout_ms;
    size_t min_payload;
    pthread_t thread;
    int wakeup_fd; /* an eventfd that wakes the I/O thread */
    _Atomic uint64_t connect_count, dropped_count, max_payload;
    _Atomic uint64_t deadline_ms; /* monotonic deadline of the I/O thread's current operation; 0 if none */
    struct error last_error;
    bool is_abandoned; /* the I/O thread did not exit, so this struct is never freed */

    pthread_mutex_t lock;
    pthread_cond_t state_changed;
    struct message_queue incoming, outgoing;
    uv_async_t *wakeup; /* the owner's handle; NULL before start and after stop */
    int socket;         /* -1 while disconnected */
    bool is_connected, is_running;
};

static uint64_t get_now_ms(void) {
    return clock_monotonic_ns() / 1000000;
}

struct nats_message *nats_message_new(size_t size) {
    struct nats_message *message = budget_alloc(sizeof *message + size, ALLOC_ESSENTIAL);
    if (message != NULL)
        message->size = size;
    return message;
}

void nats_message_free(struct nats_message *message) {
    budget_free(message, sizeof *message + message->size);
}

/* Appends `message` to `queue`, or frees it and counts a drop if not `is_accepting`, the queue is full or memory is
 * low. The caller holds the lock. */
static void enqueue_or_drop(struct nats_connection *nats, struct message_queue *queue, struct nats_message *message,
                            bool is_accepting) {
    if (is_accepting && queue->bytes < MAX_QUEUE_BYTES &&
        (STAILQ_EMPTY(&queue->list) || budget_has_headroom(ALLOC_BACKLOG))) {
        STAILQ_INSERT_TAIL(&queue->list, message, next);
        queue->bytes += sizeof *message + message->size;
    } else {
        nats->dropped_count++;
        nats_message_free(message);
    }
}

static struct nats_message *dequeue_message(struct nats_connection *nats, struct message_queue *queue) {
    pthread_mutex_lock(&nats->lock);
    struct nats_message *message = STAILQ_FIRST(&queue->list);
    if (message != NULL) {
        STAILQ_REMOVE_HEAD(&queue->list, next);
        queue->bytes -= sizeof *message + message->size;
    }
    pthread_mutex_unlock(&nats->lock);
    return message;
}

void nats_connection_publish(struct nats_connection *nats, struct nats_message *message) {
    pthread_mutex_lock(&nats->lock);
    bool was_empty = nats->outgoing.bytes == 0;
    enqueue_or_drop(nats, &nats->outgoing, message, nats->is_connected);
    pthread_mutex_unlock(&nats->lock);
    if (was_empty)
        eventfd_write(nats->wakeup_fd, 1);
}

struct nats_message *nats_connection_receive(struct nats_connection *nats) {
    return dequeue_message(nats, &nats->incoming);
}

uint64_t nats_connection_get_connect_count(const struct nats_connection *nats) {
    return nats->connect_count;
}

uint64_t nats_connection_get_dropped_count(const struct nats_connection *nats) {
    return nats->dropped_count;
}

size_t nats_connection_get_max_payload(const struct nats_connection *nats) {
    return nats->max_payload;
}

static bool is_stopping(struct nats_connection *nats) {
    pthread_mutex_lock(&nats->lock);
    bool stopping = nats->wakeup == NULL;
    pthread_mutex_unlock(&nats->lock);
    return stopping;
}

/* Unblocks the I/O thread: shuts down its socket, or signals it if it has none yet. */
static void interrupt_io_thread(struct nats_connection *nats) {
    pthread_mutex_lock(&nats->lock);
    if (nats->socket >= 0)
        shutdown(nats->socket, SHUT_RDWR);
    else if (nats->is_running)
        pthread_kill(nats->thread, INTERRUPT_SIGNAL);
    pthread_mutex_unlock(&nats->lock);
}

void nats_connection_check_deadline(struct nats_connection *nats) {
    uint64_t deadline_ms = nats->deadline_ms;
    if (deadline_ms != 0 && get_now_ms() > deadline_ms)
        interrupt_io_thread(nats);
}

static void set_socket(struct nats_connection *nats, int socket) {
    pthread_mutex_lock(&nats->lock);
    nats->socket = socket;
    pthread_mutex_unlock(&nats->lock);
}

static natsStatus on_attach(void **user, void *nats, natsConnection *connection, natsSock socket) {
    (void)connection;
    set_socket(*user = nats, socket);
    return NATS_OK;
}

/* nats.c disables reading just before it closes the socket. */
static natsStatus on_read_interest(void *nats, bool enabled) {
    if (!enabled)
        set_socket(nats, -1);
    return NATS_OK;
}

static natsStatus on_write_interest(void *nats, bool enabled) {
    (void)nats, (void)enabled;
    return NATS_OK;
}

static natsStatus on_detach(void *nats) {
    return on_read_interest(nats, false);
}

static void on_async_error(natsConnection *connection, natsSubscription *subscription, natsStatus status,
                           void *context) {
    (void)connection, (void)subscription, (void)context;
    log_rate_limited("backplane", "NATS reports: %s%s", natsStatus_GetText(status),
                     status == NATS_NOT_PERMITTED ? "; let this user publish and subscribe to throng.>" : "");
}

/* The nats.c objects of one connection to one server. */
struct nats_session {
    natsConnection *connection;
    natsSubscription *subscriptions[NATS_SUBJECT_COUNT];
    int socket;
};

static void enqueue_received(struct nats_connection *nats, natsMsg *received) {
    size_t size = (size_t)natsMsg_GetDataLength(received);
    struct nats_message *message = size > 0 && size <= MESSAGE_MAX_BYTES ? nats_message_new(size) : NULL;
    if (message == NULL) {
        nats->dropped_count++;
        return;
    }
    memcpy(message->bytes, natsMsg_GetData(received), size);
    pthread_mutex_lock(&nats->lock);
    enqueue_or_drop(nats, &nats->incoming, message, nats->wakeup != NULL);
    pthread_mutex_unlock(&nats->lock);
}

static void wake_owner(struct nats_connection *nats) {
    pthread_mutex_lock(&nats->lock);
    if (nats->wakeup != NULL)
        uv_async_send(nats->wakeup);
    pthread_mutex_unlock(&nats->lock);
}

static void receive_messages(struct nats_connection *nats, struct nats_session *session) {
    natsConnection_ProcessReadEvent(session->connection);
    bool has_received = false;
    for (size_t i = 0; i < NATS_SUBJECT_COUNT; i++) {
        uint64_t count = 0;
        natsSubscription_QueuedMsgs(session->subscriptions[i], &count);
        for (natsMsg *received;
             count > 0 && natsSubscription_NextMsg(&received, session->subscriptions[i], 0) == NATS_OK; count--) {
            enqueue_received(nats, received);
            natsMsg_Destroy(received);
            has_received = true;
        }
    }
    if (has_received)
        wake_owner(nats);
}

/* Publishes queued messages and writes nats.c's buffer. Returns whether there is more to write. */
static bool send_messages(struct nats_connection *nats, struct nats_session *session) {
    struct nats_message *message = NULL;
    for (int buffered = natsConnection_Buffered(session->connection);
         buffered >= 0 && buffered < IO_BUFFER_BYTES / 2;) {
        if ((message = dequeue_message(nats, &nats->outgoing)) == NULL)
            break;
        nats->dropped_count += natsConnection_Publish(session->connection, message->subject.text, message->bytes,
                                                      (int)message->size) != NATS_OK;
        buffered += (int)message->size;
        nats_message_free(message);
    }
    if (natsConnection_Buffered(session->connection) > 0)
        natsConnection_ProcessWriteEvent(session->connection);
    return message != NULL || natsConnection_Buffered(session->connection) > 0;
}

/* Does I/O until the connection closes. To stop, it half-closes and waits for the server to close: close() with unread
 * input would reset the connection, and could discard the last packets sent. */
static void run_io_loop(struct nats_connection *nats, struct nats_session *session) {
    bool half_closed = false;
    nats->deadline_ms = get_now_ms() + nats->idle_timeout_ms;
    for (;;) {
        bool stopping = is_stopping(nats), has_output = !half_closed && send_messages(nats, session);
        if (natsConnection_IsClosed(session->connection))
            return;
        if (stopping && !has_output && !half_closed)
            half_closed = shutdown(session->socket, SHUT_WR) == 0;
        struct pollfd poll_fds[] = {{session->socket, (short)(POLLIN | (has_output ? POLLOUT : 0)), 0},
                                    {nats->wakeup_fd, POLLIN, 0}};
        poll(poll_fds, COUNT_OF(poll_fds), -1);
        if (poll_fds[1].revents != 0)
            eventfd_read(nats->wakeup_fd, &(eventfd_t){0});
        if (poll_fds[0].revents & ~POLLOUT) {
            nats->deadline_ms = get_now_ms() + nats->idle_timeout_ms;
            receive_messages(nats, session);
        }
    }
}

static void set_connected(struct nats_connection *nats, bool connected) {
    pthread_mutex_lock(&nats->lock);
    nats->is_connected = connected;
    nats->connect_count += connected;
    pthread_mutex_unlock(&nats->lock);
    for (struct nats_message *message; !connected && (message = dequeue_message(nats, &nats->outgoing)) != NULL;
         nats->dropped_count++)
        nats_message_free(message);
    wake_owner(nats);
}

/* Resolves `host` and stores the duration in `*elapsed_ms`. nats.c's timeout includes its own DNS lookup, so the caller
 * extends the timeout by this measurement. */
static bool measure_dns_lookup(const char *host, uint64_t *elapsed_ms, struct error *error) {
    struct addrinfo *addresses;
    uint64_t started_ms = get_now_ms();
    int result = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    *elapsed_ms = get_now_ms() - started_ms;
    if (result != 0)
        return error_set(error, "%s; check backplane.url", gai_strerror(result));
    freeaddrinfo(addresses);
    return true;
}

/* Sets `error` to the text of `status` and the settings to check. Returns false. */
static bool format_connect_error(natsStatus status, struct error *error) {
    if (status == NATS_SSL_ERROR)
        return error_set(error, "%s; check backplane.ca_file, and that the certificate names this host",
                         nats_GetLastError(NULL));
    return error_set(error, "%s; check %s", natsStatus_GetText(status),
                     status == NATS_CONNECTION_AUTH_FAILED
                         ? "backplane.user, backplane.password_file and backplane.credentials"
                     : status == NATS_SECURE_CONNECTION_WANTED ? "that nats-server has a tls block"
                                                               : "backplane.url, and that nats-server is running");
}

static bool connect_to_server(struct nats_connection *nats, const struct nats_server *server,
                              struct nats_session *session, struct error *error) {
    uint64_t lookup_ms;
    if (!measure_dns_lookup(server->host_port.host, &lookup_ms, error))
        return false;
    /* nats.c resolves IPv4 and IPv6 sequentially. */
    uint64_t step_timeout_ms = nats->connect_timeout_ms + 3 * lookup_ms,
             deadline_ms = get_now_ms() + CONNECT_STEP_COUNT * step_timeout_ms;
    natsStatus status = natsOptions_SetServers(nats->options, (const char *[]){server->address}, 1);
    natsOptions_SetTimeout(nats->options, (int64_t)step_timeout_ms);
    nats->deadline_ms = deadline_ms;
    if (status == NATS_OK)
        status = natsConnection_Connect(&session->connection, nats->options);
    for (size_t i = 0; i < NATS_SUBJECT_COUNT && status == NATS_OK; i++)
        status = natsConnection_SubscribeSync(&session->subscriptions[i], session->connection, nats->subjects[i].text);
    if (status != NATS_OK)
        return format_connect_error(get_now_ms() > deadline_ms ? NATS_TIMEOUT : status, error);
    int64_t max_payload = natsConnection_GetMaxPayload(session->connection);
    if (max_payload < (int64_t)nats->min_payload)
        return error_set(error,
                         "its max_payload of %d bytes cannot hold the largest message; raise that to 64KB or more",
                         (int)max_payload);
    nats->max_payload = (uint64_t)max_payload;
    session->socket = nats->socket;
    return true;
}

static void close_session(struct nats_connection *nats, struct nats_session *session) {
    natsConnection_Close(session->connection);
    for (size_t i = 0; i < NATS_SUBJECT_COUNT; i++)
        natsSubscription_Destroy(session->subscriptions[i]);
    natsConnection_Destroy(session->connection);
    nats->deadline_ms = 0;
}

/* Connects to `server` and does I/O until the connection ends. Returns whether the connection was established. */
static bool run_session(struct nats_connection *nats, const struct nats_server *server) {
    struct nats_session session = {0};
    struct error error = {""};
    bool connected = connect_to_server(nats, server, &session, &error);
    if (connected) {
        set_connected(nats, true);
        run_io_loop(nats, &session);
        set_connected(nats, false);
    }
    close_session(nats, &session);
    if (is_stopping(nats))
        return connected;
    if (connected)
        log_rate_limited("backplane", "lost the connection to NATS; reconnecting");
    else if (strcmp(error.text, nats->last_error.text) != 0)
        log_rate_limited("backplane", "cannot connect to NATS at %s: %s", server->host_port.host, error.text);
    nats->last_error = error;
    return connected;
}

/* The I/O thread: tries the servers round-robin, with exponential backoff. nats.c's own reconnect is disabled, because
 * it buffers while disconnected and abandons a server that rejects it twice. */
static void *run_io_thread(void *context) {
    struct nats_connection *nats = context;
    size_t count = nats->servers.count, next = randombytes_uniform((uint32_t)count);
    for (uint64_t backoff_ms = RECONNECT_INITIAL_DELAY_MS; !is_stopping(nats);) {
        bool connected = false;
        for (size_t attempt_count = 0; attempt_count < count && !connected && !is_stopping(nats); attempt_count++)
            connected = run_session(nats, &nats->servers.list[next++ % count]);
        backoff_ms = connected ? RECONNECT_INITIAL_DELAY_MS : MIN(2 * backoff_ms, (uint64_t)RECONNECT_MAX_DELAY_MS);
        struct timespec deadline = timed_wait_get_deadline(backoff_ms);
        pthread_mutex_lock(&nats->lock);
        while (nats->wakeup != NULL && pthread_cond_timedwait(&nats->state_changed, &nats->lock, &deadline) == 0) {
        }
        pthread_mutex_unlock(&nats->lock);
    }
    nats_ReleaseThreadMemory();
    pthread_mutex_lock(&nats->lock);
    nats->is_running = false;
    pthread_cond_broadcast(&nats->state_changed);
    pthread_mutex_unlock(&nats->lock);
    return NULL;
}

/* Configures nats.c for single-threaded I/O: without pings none of its timers accesses the connection, and with
 * SendAsap it starts no flusher thread. */
static bool set_options(struct nats_connection *nats) {
    natsOptions *options = nats->options;
    return natsOptions_SetName(options, "throngd") == NATS_OK &&
           natsOptions_SetAllowReconnect(options, false) == NATS_OK &&
           natsOptions_SetPingInterval(options, 0) == NATS_OK && natsOptions_SetSendAsap(options, true) == NATS_OK &&
           natsOptions_SetIOBufSize(options, IO_BUFFER_BYTES) == NATS_OK &&
           natsOptions_SetErrorHandler(options, on_async_error, NULL) == NATS_OK &&
           natsOptions_SetEventLoop(options, nats, on_attach, on_read_interest, on_write_interest, on_detach) ==
               NATS_OK;
}

struct nats_connection *nats_connection_new(const char *directory, const struct settings *settings, size_t min_payload,
                                            struct error *error) {
    error_format(error, "cannot set up the NATS client: out of memory or descriptors");
    struct nats_connection *nats = calloc(1, sizeof *nats);
    if (nats == NULL)
        return NULL;
    timed_wait_init(&nats->state_changed);
    pthread_mutex_init(&nats->lock, NULL);
    STAILQ_INIT(&nats->incoming.list);
    STAILQ_INIT(&nats->outgoing.list);
    nats->socket = -1;
    nats->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    nats->max_payload = nats->min_payload = min_payload;
    nats->connect_timeout_ms = MAX(settings->backplane_timeout_ms / 3, (uint64_t)MIN_CONNECT_TIMEOUT_MS);
    nats->idle_timeout_ms = MAX(settings->backplane_timeout_ms / 2, (uint64_t)MIN_IDLE_TIMEOUT_MS);
    nats_servers_parse(&nats->servers, settings);
    if (nats->wakeup_fd >= 0 && natsOptions_Create(&nats->options) == NATS_OK && set_options(nats) &&
        nats_options_set_security(nats->options, &nats->servers, directory, settings, error))
        return nats;
    nats_connection_free(nats);
    return NULL;
}

static void on_interrupt_signal(int signal_number) {
    (void)signal_number;
}

bool nats_connection_start(struct nats_connection *nats, const struct nats_subject subjects[NATS_SUBJECT_COUNT],
                           uv_async_t *wakeup) {
    sigaction(INTERRUPT_SIGNAL, &(struct sigaction){.sa_handler = on_interrupt_signal}, NULL);
    memcpy(nats->subjects, subjects, sizeof nats->subjects);
    pthread_mutex_lock(&nats->lock);
    bool started = nats->is_running = pthread_create(&nats->thread, NULL, run_io_thread, nats) == 0;
    nats->wakeup = started ? wakeup : NULL;
    pthread_mutex_unlock(&nats->lock);
    if (started)
        pthread_setname_np(nats->thread, "throngd-nats");
    return started;
}

static bool wait_for_thread_exit(struct nats_connection *nats, uint64_t timeout_ms) {
    struct timespec deadline = timed_wait_get_deadline(timeout_ms);
    pthread_mutex_lock(&nats->lock);
    while (nats->is_running && pthread_cond_timedwait(&nats->state_changed, &nats->lock, &deadline) == 0) {
    }
    bool has_exited = !nats->is_running;
    pthread_mutex_unlock(&nats->lock);
    return has_exited;
}

/* Exits immediately, because OpenSSL's exit handler would free memory that an abandoned thread still uses. Exit
 * handlers run in reverse order of registration. */
static void skip_exit_handlers(int status, void *unused) {
    (void)unused;
    _exit(status);
}

void nats_connection_stop(struct nats_connection *nats) {
    pthread_mutex_lock(&nats->lock);
    bool started = nats->wakeup != NULL, connected = nats->is_connected;
    nats->wakeup = NULL;
    pthread_cond_broadcast(&nats->state_changed);
    pthread_mutex_unlock(&nats->lock);
    if (!started)
        return;
    eventfd_write(nats->wakeup_fd, 1);
    bool has_exited = connected && wait_for_thread_exit(nats, STOP_TIMEOUT_MS);
    for (uint64_t waited_ms = 0; !has_exited && waited_ms < STOP_TIMEOUT_MS; waited_ms += INTERRUPT_INTERVAL_MS) {
        interrupt_io_thread(nats);
        has_exited = wait_for_thread_exit(nats, INTERRUPT_INTERVAL_MS);
    }
    /* A DNS lookup cannot be interrupted. */
    nats->is_abandoned = !has_exited;
    if (has_exited) {
        pthread_join(nats->thread, NULL);
    } else {
        pthread_detach(nats->thread);
        on_exit(skip_exit_handlers, NULL);
    }
}

void nats_connection_free(struct nats_connection *nats) {
    if (nats == NULL || nats->is_abandoned)
        return;
    natsOptions_Destroy(nats->options);
    nats_CloseAndWait(STOP_TIMEOUT_MS);
    for (struct nats_message *message; (message = nats_connection_receive(nats)) != NULL;)
        nats_message_free(message);
    if (nats->wakeup_fd >= 0)
        close(nats->wakeup_fd);
    pthread_cond_destroy(&nats->state_changed);
    pthread_mutex_destroy(&nats->lock);
    sodium_memzero(nats, sizeof *nats);
    free(nats);
}

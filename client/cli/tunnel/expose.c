/* throng expose: connects each stream from an allowed name to the target TCP service. */
#include <errno.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/reset.h"
#include "client/cli/tunnel/splice.h"
#include "common/list.h"
#include "common/netaddr.h"

enum { CONNECT_RETRANSMITS = 4 }; /* SYN retransmissions: about 30 seconds */

/* A connection attempt to the target. Its stream has no user pointer until splice_attach. */
struct connect_attempt {
    struct list list_node;
    struct throng_stream *stream; /* NULL if the stream closed during the attempt */
    uv_getaddrinfo_t lookup;
    struct addrinfo *addresses, *next_address;
    uv_poll_t poll;
    int fd;
    int error;       /* libuv error code, or 0 if connected */
    int reset_errno; /* errno, if the target accepted the connection and then reset it */
};

static struct {
    const char *target;
    struct hostport target_hostport;
    char service[8];
    uint64_t port;
    struct list attempts;
} state;

/* Splices the stream to the connected socket, or resets the stream after an error. Frees `attempt`. */
static void finish_attempt(struct connect_attempt *attempt) {
    if (attempt->stream != NULL && attempt->error == 0) {
        throng_stream_accept(attempt->stream);
        splice_attach(attempt->fd, attempt->stream, true, attempt->reset_errno);
    } else if (attempt->stream != NULL) {
        connection_log_rate_limited("cannot reach %s for %s: %s; check that the service is running", state.target,
                                    throng_stream_peer(attempt->stream), uv_strerror(attempt->error));
        throng_stream_reset(attempt->stream, uv_strerror(attempt->error));
    }
    uv_freeaddrinfo(attempt->addresses);
    list_remove(&attempt->list_node);
    free(attempt);
}

/* Starts a non-blocking connect to the next usable address. Finishes `attempt` if none remains, or if its stream has
 * closed. */
static void try_addresses(struct connect_attempt *attempt);

static void on_poll_closed(uv_handle_t *handle) {
    struct connect_attempt *attempt = handle->data;
    if (attempt->error == 0 && attempt->stream != NULL) {
        finish_attempt(attempt);
        return;
    }
    reset_socket(attempt->fd);
    attempt->fd = -1;
    try_addresses(attempt);
}

static void on_connect_result(uv_poll_t *poll, int status, int events) {
    struct connect_attempt *attempt = poll->data;
    int error = 0;
    (void)events;
    getsockopt(attempt->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    attempt->reset_errno = error == ECONNRESET || error == EPIPE ? error : 0;
    attempt->error = attempt->reset_errno != 0 ? 0 : error != 0 ? -error : status;
    uv_close((uv_handle_t *)poll, on_poll_closed);
}

static void try_addresses(struct connect_attempt *attempt) {
    while (attempt->next_address != NULL && attempt->stream != NULL) {
        const struct addrinfo *address = attempt->next_address;
        attempt->next_address = address->ai_next;
        int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (fd < 0) {
            attempt->error = -errno;
            continue;
        }
        setsockopt(fd, IPPROTO_TCP, TCP_SYNCNT, &(int){CONNECT_RETRANSMITS}, sizeof(int));
        bool started = connect(fd, address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS;
        attempt->error = started ? uv_poll_init(uv_default_loop(), &attempt->poll, fd) : -errno;
        if (attempt->error == 0) {
            attempt->fd = fd;
            attempt->poll.data = attempt;
            uv_poll_start(&attempt->poll, UV_WRITABLE, on_connect_result);
            return;
        }
        close(fd);
    }
    finish_attempt(attempt);
}

static void on_resolved(uv_getaddrinfo_t *lookup, int status, struct addrinfo *addresses) {
    struct connect_attempt *attempt = CONTAINER_OF(lookup, struct connect_attempt, lookup);
    attempt->error = status;
    attempt->addresses = attempt->next_address = addresses;
    try_addresses(attempt);
}

/* Starts a connection attempt for `stream`. The host is resolved each time, so the target's address may change. */
static void handle_stream_request(struct throng_stream *stream) {
    struct connect_attempt *attempt = calloc(1, sizeof *attempt);
    if (attempt == NULL) {
        throng_stream_reset(stream, uv_strerror(UV_ENOMEM));
        return;
    }
    attempt->stream = stream;
    attempt->fd = -1;
    list_init(&attempt->list_node);
    list_append(&state.attempts, &attempt->list_node);
    int status =
        uv_getaddrinfo(uv_default_loop(), &attempt->lookup, on_resolved, state.target_hostport.host, state.service,
                       &(struct addrinfo){.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV});
    if (status != 0)
        on_resolved(&attempt->lookup, status, NULL);
}

static void cancel_attempt(const struct throng_stream *stream) {
    LIST_FOR_EACH (node, &state.attempts) {
        struct connect_attempt *attempt = CONTAINER_OF(node, struct connect_attempt, list_node);
        if (attempt->stream != stream)
            continue;
        attempt->stream = NULL;
        if (attempt->addresses == NULL) /* otherwise lookups would accumulate behind a slow resolver */
            uv_cancel((uv_req_t *)&attempt->lookup);
        if (attempt->fd >= 0 && !uv_is_closing((uv_handle_t *)&attempt->poll))
            uv_close((uv_handle_t *)&attempt->poll, on_poll_closed);
        return;
    }
}

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)user;
    if (event->type == THRONG_EVENT_STREAM_REQUESTED)
        handle_stream_request(event->stream);
    else if (event->type == THRONG_EVENT_STREAM_CLOSED && throng_stream_user(event->stream) == NULL)
        cancel_attempt(event->stream);
    else if (event->stream != NULL)
        splice_handle_event(event);
    else if (event->type == THRONG_EVENT_CONNECTED)
        cli_print_message("exposing %s as %s:%" PRIu32, state.target, throng_name(client), event->port);
    else if (event->type == THRONG_EVENT_TURNED_AWAY)
        connection_log_rate_limited("rejected a client: %s", event->text);
}

int command_expose(int argc, char **argv) {
    struct cli_list allowed = {0};
    const struct cli_option options[] = {
        {"allow", "NAME", "a client that may use the service; repeat it for more", .list = &allowed, .required = true},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "-p PROFILE expose PORT HOST:PORT --allow NAME",
        .description =
            "Offers the TCP service at HOST:PORT as your own NAME:PORT, to the allowed names only.\n"
            "The relay cannot read the traffic. This replaces any program or gateway of your name that holds PORT.\n",
        .examples = "  throng -p server.profile expose 22 127.0.0.1:22 --allow alice --allow bob\n",
        .options = options,
        .min_positionals = 2,
        .max_positionals = 2,
    };
    int first_argument = cli_parse(&syntax, argc, argv);
    struct error parse_error;
    state.target = argv[first_argument + 1];
    if (!units_parse(UNIT_COUNT, argv[first_argument], 0, UINT32_MAX, &state.port, &parse_error))
        return cli_report_usage_error("PORT: %s", parse_error.text);
    if (!hostport_parse(state.target, &state.target_hostport, &parse_error))
        return cli_report_usage_error("%s", parse_error.text);
    snprintf(state.service, sizeof state.service, "%u", state.target_hostport.port);
    list_init(&state.attempts);

    struct throng *client;
    struct throng_error error;
    int exit_code = connection_create_for_tunnel(on_event, &client);
    if (exit_code != CLI_OK)
        return exit_code;
    for (size_t i = 0; i < allowed.count; i++)
        if (throng_allow(client, allowed.items[i], &error) != THRONG_OK)
            return connection_destroy(cli_report_usage_error("--allow: %s", error.text));
    throng_set(client, THRONG_OPTION_PORT, (uint32_t)state.port);
    throng_limit_streams(client, splice_raise_fd_limit());
    return connection_run(CONNECTION_SERVICE);
}

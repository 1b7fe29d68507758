/* throng pipe: connects one stream to standard input and output. */
#include <string.h>
#include <sys/param.h>

#include "client/cli/commands.h"
#include "client/cli/connection.h"
#include "client/cli/console.h"
#include "common/error.h"

enum {
    BUFFER_BYTES = 128 * 1024,
    STREAM_CLOSE_TIMEOUT_MS = 1000, /* for the stream to close, after the reader of standard output has closed it */
    DRAIN_TIMEOUT_MS = 10000,       /* for standard output to drain, after the stream has failed */
};

static struct {
    struct throng *client;
    struct throng_stream *stream; /* NULL once the stream has closed */
    bool writing, peer_ended;
    struct error failure; /* the stream's error; empty after a clean close */
    uv_timer_t timer;
    size_t input_start, input_end; /* the range of `input` that is not yet written to the stream */
    char input[BUFFER_BYTES], output[BUFFER_BYTES];
} state;

static void on_read_complete(ssize_t result);

static void forward_input(void) {
    state.input_start +=
        throng_stream_write(state.stream, state.input + state.input_start, state.input_end - state.input_start);
    if (state.input_start == state.input_end)
        console_read(state.input, sizeof state.input, on_read_complete);
}

static void on_read_complete(ssize_t result) {
    if (state.stream == NULL)
        return;
    state.input_start = 0;
    state.input_end = (size_t)MAX(result, 0);
    if (result > 0)
        forward_input();
    else if (result == 0)
        throng_stream_shutdown(state.stream);
    else
        connection_fail("cannot read standard input: %s", strerror((int)-result));
}

/* Propagates the peer's half-close and reports the result, but only once all earlier data has been written. */
static void finish_if_drained(void) {
    if (state.writing)
        return;
    if (state.peer_ended)
        console_close_output();
    if (state.stream == NULL && state.failure.text[0] != '\0')
        connection_fail("%s", state.failure.text);
    else if (state.stream == NULL)
        connection_succeed();
}

static void on_write_complete(ssize_t result) {
    state.writing = false;
    if (result < 0)
        connection_fail("cannot write to standard output: %s", strerror((int)-result));
    else if (state.stream != NULL)
        throng_stream_resume(state.stream);
    finish_if_drained();
}

static void on_timeout(uv_timer_t *timer) {
    (void)timer;
    if (state.failure.text[0] != '\0')
        connection_fail("%s", state.failure.text);
    else if (!state.peer_ended || state.writing)
        connection_fail("cannot write to standard output: its reader has gone");
}

/* A reader that has all its data may close just before the stream ends, so the failure is deferred. */
static void on_output_closed(void) {
    uv_timer_start(&state.timer, on_timeout, STREAM_CLOSE_TIMEOUT_MS, 0);
}

static void handle_stream_closed(const struct throng_event *event) {
    state.stream = NULL;
    if (event->status != THRONG_OK) {
        error_format(&state.failure, "%s", event->text);
        uv_timer_start(&state.timer, on_timeout, DRAIN_TIMEOUT_MS, 0);
    }
    finish_if_drained();
}

static void handle_stream_data(const struct throng_event *event) {
    size_t chunk_length = state.writing ? 0 : MIN(event->length, sizeof state.output);
    throng_stream_hold(event->stream, event->length - chunk_length);
    if (chunk_length > 0) {
        state.writing = true;
        console_write(memcpy(state.output, event->payload, chunk_length), chunk_length, on_write_complete);
    }
}

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)client;
    (void)user;
    if (event->type == THRONG_EVENT_STREAM_OPENED) {
        console_read(state.input, sizeof state.input, on_read_complete);
    } else if (event->type == THRONG_EVENT_STREAM_WRITABLE && state.input_start < state.input_end) {
        forward_input();
    } else if (event->type == THRONG_EVENT_STREAM_DATA) {
        handle_stream_data(event);
    } else if (event->type == THRONG_EVENT_STREAM_ENDED) {
        state.peer_ended = true;
        finish_if_drained();
    } else if (event->type == THRONG_EVENT_STREAM_CLOSED) {
        handle_stream_closed(event);
    }
}

int command_pipe(int argc, char **argv) {
    static const struct cli_syntax syntax = {
        .usage = "-p PROFILE pipe NAME:PORT",
        .description = "Connects standard input and output to the service that NAME exposes at its PORT.\n"
                       "Exits 0 only if both directions ended with every byte delivered.\n",
        .examples = "  ssh -o ProxyCommand='throng -p alice.profile pipe %h:22' server\n",
        .min_positionals = 1,
        .max_positionals = 1,
    };
    const char *destination = argv[cli_parse(&syntax, argc, argv)];
    int exit_code = connection_create_for_tunnel(on_event, &state.client);
    if (exit_code != CLI_OK)
        return exit_code;
    struct throng_error error;
    enum throng_status status = throng_stream_open(state.client, destination, &state.stream, &error);
    if (status != THRONG_OK)
        return connection_destroy(
            (status == THRONG_ERR_INVALID ? cli_report_usage_error : cli_report_error)("%s", error.text));
    uv_timer_init(uv_default_loop(), &state.timer);
    console_watch_output(on_output_closed);
    return connection_run(CONNECTION_ONE_SHOT);
}

/* The process's single client: creates it from the global flags, runs it, and determines the exit code.
 *
 * A command exits 0 in only two cases: it calls connection_succeed, or it is a service and receives SIGTERM. */
#ifndef THRONG_CLIENT_CLI_CONNECTION_H
#define THRONG_CLIENT_CLI_CONNECTION_H

#include <uv.h>

#include "client/throng.h"
#include "common/cli.h"

/* The default timeout is long enough for a maximum-size message to reach a peer on a 10 kbit/s link. */
enum { COMMAND_TIMEOUT_MS = 30000, COMMAND_MAX_TIMEOUT_MS = 14 * 24 * 3600 * 1000 };

/* The global options, which precede the subcommand. main parses them. */
extern const struct cli_option connection_options[];

/* Creates the client on uv_default_loop() from the global options. Returns CLI_OK, or prints an error and returns an
 * exit code. The caller then sets the client's options and calls connection_run. `handler` receives every event except
 * THRONG_EVENT_MESSAGE. */
int connection_create(throng_handler *handler, struct throng **client);

/* Calls connection_create for a command that requires TCP. Reports a usage error if --udp was given. */
int connection_create_for_tunnel(throng_handler *handler, struct throng **client);

/* Callbacks of a command that consumes messages. Without a consumer, every message is declined. */
struct connection_consumer {
    void (*on_message)(const struct throng_event *message); /* must acknowledge or decline `message`, now or later */
    void (*on_signal)(int signal_number);                   /* must lead to connection_close promptly */
    void (*on_closed)(void);                                /* the client must not be used after this call */
};

/* Registers `consumer`, which must remain valid until connection_run returns. */
void connection_set_consumer(const struct connection_consumer *consumer);

enum connection_mode {
    CONNECTION_ONE_SHOT,       /* fails on a signal, or if the first connection attempt fails */
    CONNECTION_ONE_SHOT_RETRY, /* fails on a signal, but retries the first connection attempt */
    CONNECTION_SERVICE,        /* always reconnects and never completes; SIGTERM exits 0 */
};

/* Runs the client until it has closed, frees it, and returns the exit code. Other pending work on the loop is dropped.
 * After SIGINT or SIGHUP it does not return: it re-raises the signal, as a shell expects. */
int connection_run(enum connection_mode mode);

/* Frees the client without running it further, and returns `exit_code`. */
int connection_destroy(int exit_code);

/* Marks the command as complete and closes the client. The exit code is CLI_OK unless a failure is also reported. */
void connection_succeed(void);

/* Prints the error, sets the exit code to CLI_FAILED, and closes the client. Only the first error is printed. */
__attribute__((format(printf, 1, 2))) void connection_fail(const char *format, ...);

/* Closes the client after a signal. Reports a failure if a one-shot command is incomplete. */
void connection_close(void);

/* Prints a line to standard error, limited to 10 lines per 10 seconds. Use it for events that a peer can trigger. */
__attribute__((format(printf, 1, 2))) void connection_log_rate_limited(const char *format, ...);

#endif

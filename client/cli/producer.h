/* Sends a command's input: one argument, each line of standard input, or all of it as one message. The command succeeds
 * only if every message succeeds. Sending stops after the first failure. */
#ifndef THRONG_CLIENT_CLI_PRODUCER_H
#define THRONG_CLIENT_CLI_PRODUCER_H

#include "client/cli/connection.h"

struct producer {
    const char *destination; /* for errors: "the message to DESTINATION was not sent" */
    const char *text;        /* NULL: read standard input */
    bool whole, lines;
    /* Queues one message, as throng_send does. The event that reports its result carries `tag`. */
    enum throng_status (*send)(const void *payload, size_t length, uint64_t tag);
    size_t (*get_max_payload)(const struct throng *client); /* NULL means throng_max_payload */
};

/* Entries for a command's cli_option array. */
// clang-format off
#define PRODUCER_OPTIONS(producer)                                                                                     \
    {"whole", NULL, "send all of standard input as one message, unchanged", .flag = &(producer).whole},          \
    {"lines", NULL, "split standard input into lines even if it is not text", .flag = &(producer).lines}
// clang-format on

/* Text to append to the command's help. */
#define PRODUCER_HELP_TEXT                                                                                             \
    "Without TEXT, each line of standard input is a message, less its line end (LF, or CR and LF).\n"                  \
    "Input that is not UTF-8 text needs --whole or --lines. A message holds up to 32768 bytes.\n"

/* An event handler for connection_create. It records THRONG_EVENT_DELIVERED, _KEPT, _UNDELIVERED and _UNCONFIRMED as
 * results, and resumes sending on THRONG_EVENT_WRITABLE. */
throng_handler producer_handle_event;

/* Records the result of message `tag`. On success, `failure` and `reason` are NULL. Otherwise `failure` is a phrase
 * such as "was not stored", and `reason` is the cause. */
void producer_record_result(uint64_t tag, const char *failure, const char *reason);

/* Settles a message that only some of its recipients accepted, as `error` describes. Later messages are still sent,
 * and the command fails at the end. */
void producer_settle_partial(uint64_t tag, const char *error);

/* Starts sending the input that `producer` describes, and calls connection_run. Returns the exit code. */
int producer_run(struct throng *client, const struct producer *producer, enum connection_mode mode);

#endif

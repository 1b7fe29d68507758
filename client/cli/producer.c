#include "client/cli/producer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/console.h"
#include "client/cli/text_check.h"

static struct {
    struct throng *client;
    struct producer producer;
    bool by_line, read_in_progress, at_eof, all_sent, stopped;
    bool requires_text;
    uint64_t read_bytes, checked_bytes; /* totals; the unchecked bytes are the last of those at `cursor` */
    uint64_t sent_count, success_count, failure_count;
    uint64_t partial;   /* of `success_count`, those that some recipients refused */
    const char *cursor; /* start of the unsent input */
    size_t remaining;
    char buffer[4 * THRONG_MAX_PAYLOAD];
} state;

/* Ends the command once every sent message has a result. It waits for messages in flight even after a failure, so that
 * the final count is exact. */
static void finish_if_done(void) {
    if (state.success_count + state.failure_count < state.sent_count)
        return;
    if (state.stopped)
        connection_fail("%" PRIu64 " of %" PRIu64 " lines were acknowledged, and no later line was sent",
                        state.success_count, state.sent_count);
    else if (state.all_sent && state.partial > 0)
        connection_fail("%" PRIu64 " of %" PRIu64 " lines did not reach every subscriber", state.partial,
                        state.sent_count);
    else if (state.all_sent)
        connection_succeed();
}

void producer_record_result(uint64_t tag, const char *failure, const char *reason) {
    if (failure != NULL && !state.by_line)
        connection_fail("the message to %s %s: %s", state.producer.destination, failure, reason);
    else if (failure != NULL && !state.stopped)
        cli_print_message("line %" PRIu64 " to %s %s: %s", tag, state.producer.destination, failure, reason);
    state.success_count += failure == NULL;
    state.failure_count += failure != NULL;
    state.stopped |= failure != NULL;
    finish_if_done();
}

void producer_settle_partial(uint64_t tag, const char *error) {
    if (!state.by_line) {
        producer_record_result(tag, "did not reach every subscriber", error);
        return;
    }
    cli_print_message("line %" PRIu64 " to %s did not reach every subscriber: %s", tag, state.producer.destination,
                      error);
    state.partial++;
    producer_record_result(tag, NULL, NULL);
}

/* Queues one message, or records its failure. Returns false if the send queue is full or the client is closing. */
static bool try_send_message(const char *payload, size_t length) {
    enum throng_status status = state.producer.send(payload, length, state.sent_count + 1);
    if (status == THRONG_ERR_AGAIN || status == THRONG_ERR_CLOSED)
        return false;
    state.sent_count++;
    if (status == THRONG_OK)
        return true;
    char reason[128];
    size_t max_length =
        (state.producer.get_max_payload != NULL ? state.producer.get_max_payload : throng_max_payload)(state.client);
    snprintf(reason, sizeof reason, "it is too large; send at most %zu bytes at a time%s", max_length,
             max_length < THRONG_MAX_PAYLOAD ? ", or use TCP" : "");
    producer_record_result(state.sent_count, "was not sent",
                           status == THRONG_ERR_TOO_LARGE ? reason : throng_status_text(status));
    return true;
}

static void on_read_complete(ssize_t result);

static void refill_buffer(void) {
    state.cursor = memmove(state.buffer, state.cursor, state.remaining);
    state.read_in_progress = true;
    console_read(state.buffer + state.remaining, sizeof state.buffer - state.remaining, on_read_complete);
}

static void send_input(void) {
    while (!state.read_in_progress && !state.stopped && !state.all_sent) {
        const char *newline = state.by_line ? memchr(state.cursor, '\n', state.remaining) : NULL;
        if (newline == NULL && !state.at_eof && state.remaining <= THRONG_MAX_PAYLOAD + 1) {
            refill_buffer();
            return;
        }
        size_t length = newline != NULL ? (size_t)(newline - state.cursor) : state.remaining;
        bool crlf = newline != NULL && length > 0 && state.cursor[length - 1] == '\r';
        bool past_last_line = state.by_line && state.remaining == 0;
        if (!past_last_line && !try_send_message(state.cursor, length - crlf))
            return;
        state.cursor += length + (newline != NULL);
        state.remaining -= length + (newline != NULL);
        state.all_sent = newline == NULL;
    }
    finish_if_done();
}

/* Prints the error for input whose byte at `offset` is not text. */
static void report_binary_input(uint64_t offset) {
    cli_print_message("standard input is not UTF-8 text at byte offset %" PRIu64
                      ", and splitting it into lines would alter it; "
                      "use --whole to send it unchanged as one message, or --lines to split it anyway",
                      offset);
}

static void on_read_complete(ssize_t result) {
    if (result < 0) {
        connection_fail("cannot read standard input: %s", strerror((int)-result));
        return;
    }
    state.read_in_progress = false;
    state.at_eof = result == 0;
    state.remaining += (size_t)result;
    state.read_bytes += (size_t)result;
    size_t unchecked = (size_t)(state.read_bytes - state.checked_bytes);
    if (state.requires_text && !state.stopped &&
        !text_check_chunk(state.cursor + state.remaining - unchecked, unchecked, state.at_eof, &state.checked_bytes)) {
        report_binary_input(state.checked_bytes);
        state.stopped = true;
    }
    send_input();
}

static void record_failure(const struct throng_event *event, const char *failure) {
    char reason[THRONG_ERROR_TEXT];
    snprintf(reason, sizeof reason, "%s%s", event->text,
             event->status == THRONG_ERR_OFFLINE ? ". If it is asleep or away, send with --keep" : "");
    producer_record_result(event->tag, failure, reason);
}

void producer_handle_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)client;
    (void)user;
    if (event->status == THRONG_ERR_CLOSED) /* The code that closed the client reports the reason. */
        return;
    if (event->type == THRONG_EVENT_DELIVERED || event->type == THRONG_EVENT_KEPT)
        producer_record_result(event->tag, NULL, NULL);
    else if (event->type == THRONG_EVENT_UNDELIVERED)
        record_failure(event, "was not delivered");
    else if (event->type == THRONG_EVENT_UNCONFIRMED)
        record_failure(event, "may not have arrived");
    else if (event->type == THRONG_EVENT_WRITABLE)
        send_input();
}

int producer_run(struct throng *client, const struct producer *producer, enum connection_mode mode) {
    if (producer->whole && producer->text != NULL)
        return connection_destroy(
            cli_report_usage_error("--whole sends standard input; leave out either it or the text"));
    if (producer->lines && (producer->whole || producer->text != nullptr))
        return connection_destroy(cli_report_usage_error("--lines splits standard input; leave out either it or %s",
                                                         producer->whole ? "--whole" : "the text"));
    state.client = client;
    state.producer = *producer;
    state.by_line = producer->text == NULL && !producer->whole;
    state.requires_text = state.by_line && !producer->lines;
    uint64_t invalid_offset;
    if (state.requires_text && !text_check_file(STDIN_FILENO, &invalid_offset)) {
        report_binary_input(invalid_offset);
        return connection_destroy(CLI_FAILED);
    }
    state.at_eof = producer->text != NULL;
    state.cursor = producer->text != NULL ? producer->text : state.buffer;
    state.remaining = producer->text != NULL ? strlen(producer->text) : 0;
    send_input();
    return connection_run(mode);
}

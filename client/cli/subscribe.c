/* throng subscribe and throng unsubscribe. */
#include <inttypes.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/consumer.h"

#define NO_PORT UINT64_MAX

enum { MAX_FILTERS = 1024 };

static struct {
    struct throng *client;
    struct consumer_flags flags;
    const char *filters[MAX_FILTERS];
    size_t filter_count, response_count, resubscribed_count;
    uint64_t port;
    bool keep, not_own, no_retained, requests_sent;
} state = {.port = NO_PORT};

/* Validates the `count` filters in `arguments`, and stores them without duplicates. Returns an exit code. */
static int parse_filters(char **arguments, int count) {
    for (int i = 0; i < count; i++) {
        const char *error = throng_filter_problem(arguments[i]);
        if (error != NULL)
            return count == 1 ? cli_report_usage_error("the filter %s", error)
                              : cli_report_usage_error("filter %d %s", i + 1, error);
        size_t index = 0;
        while (index < state.filter_count && strcmp(state.filters[index], arguments[i]) != 0)
            index++;
        state.filters[index] = arguments[i];
        state.filter_count += index == state.filter_count;
    }
    return CLI_OK;
}

static void send_subscribe(const char *filter) {
    unsigned flags = (state.keep ? THRONG_SUBSCRIBE_KEEP : 0U) | (state.not_own ? THRONG_SUBSCRIBE_NOT_OWN : 0U) |
                     (state.no_retained ? THRONG_SUBSCRIBE_NO_RETAINED : 0U);
    enum throng_status status = throng_subscribe(state.client, (uint32_t)state.port, filter, flags, 0);
    if (status != THRONG_OK && status != THRONG_ERR_CLOSED)
        connection_fail("cannot subscribe to %s: %s", filter, throng_status_text(status));
}

/* Starts consuming the mailbox only once all subscriptions are stored; otherwise --count could end the command
 * first. */
static void handle_subscribed(const struct throng_event *event) {
    if (event->status == THRONG_ERR_NETWORK || event->status == THRONG_ERR_TIMEOUT) {
        connection_log_rate_limited("not subscribed to %s yet: %s", event->topic, event->text);
        send_subscribe(event->topic);
    } else if (event->status != THRONG_OK && event->status != THRONG_ERR_CLOSED) {
        connection_fail("cannot subscribe to %s: %s", event->topic, event->text);
    } else if (event->status == THRONG_OK && ++state.response_count == state.filter_count) {
        cli_print_message("subscribed");
        if (state.keep && throng_read_mail(state.client, (uint32_t)state.port, (uint32_t)state.port,
                                           consumer_get_window(&state.flags), 0) == THRONG_ERR_NOMEM)
            connection_fail("cannot read the mailbox: %s", throng_status_text(THRONG_ERR_NOMEM));
    }
}

/* Prints "subscribed" once the library has restored every durable subscription, and fails if one is refused. */
static void handle_resubscribed(const struct throng_event *event) {
    if (event->status != THRONG_OK)
        connection_fail("cannot subscribe to %s again: %s", event->topic, event->text);
    else if (++state.resubscribed_count % state.filter_count == 0 && state.response_count == state.filter_count)
        cli_print_message("subscribed");
}

static void on_subscribe_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)client;
    (void)user;
    if (event->type == THRONG_EVENT_CONNECTED) {
        for (size_t i = 0; !state.requests_sent && i < state.filter_count; i++)
            send_subscribe(state.filters[i]);
        state.requests_sent = true;
        state.resubscribed_count = 0;
        state.response_count = state.keep ? state.response_count : 0;
    } else if (event->type == THRONG_EVENT_SUBSCRIBED) {
        handle_subscribed(event);
    } else if (event->type == THRONG_EVENT_RESUBSCRIBED) {
        handle_resubscribed(event);
    } else if (event->type == THRONG_EVENT_MISSED && event->count > 0) {
        cli_print_message("warning: missed %" PRIu32 " messages: %s", event->count, event->text);
    } else if (event->type == THRONG_EVENT_MISSED) {
        connection_log_rate_limited("warning: may have missed %s: %s",
                                    strcmp(event->reason, "retained") == 0 ? "retained values" : "messages",
                                    event->text);
    }
    consumer_handle_event(event);
}

int command_subscribe(int argc, char **argv) {
    const struct cli_option options[] = {
        {"keep", NULL, "have the relay keep matches in a mailbox, from now until throng unsubscribe",
         .flag = &state.keep},
        {"port", "N", "claim this address; with --keep, the port of that mailbox (0)", .number = &state.port,
         .max = UINT32_MAX},
        {"not-own", NULL, "leave out what this name publishes", .flag = &state.not_own},
        {"no-retained", NULL, "leave out the values that were retained before", .flag = &state.no_retained},
        CONSUMER_OPTIONS(state.flags),
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "-p PROFILE subscribe FILTER... [OPTIONS]",
        .description =
            "Prints each message whose topic matches a FILTER, and a newline. In a filter, + stands for one\n"
            "level and a last # for any number; put it in quotes. The topic is in --json, and in THRONG_TOPIC.\n"
            "Without --keep, it gets only what is published while it is connected and keeps up.\n"
            "\n" CONSUMER_HELP_TEXT,
        .examples = "  throng -p display.profile subscribe 'site/+/tariff' --json\n"
                    "  throng -p ingest.profile subscribe 'readings/#' --keep --share --exec ./store-reading\n"
                    "  throng -p office.profile subscribe '$presence/#' --json\n",
        .options = options,
        .min_positionals = 1,
        .max_positionals = MAX_FILTERS,
    };
    int first_argument = cli_parse(&syntax, argc, argv);
    if (state.flags.share && !state.keep)
        return cli_report_usage_error("--share needs --keep: only a mailbox can be shared");
    if (state.no_retained && state.keep)
        return cli_report_usage_error(
            "--no-retained cannot go with --keep, which gets the retained values only when it is new");
    int exit_code = parse_filters(argv + first_argument, argc - first_argument);
    if (exit_code != CLI_OK || (exit_code = connection_create(on_subscribe_event, &state.client)) != CLI_OK)
        return exit_code;
    if (state.keep && state.port == NO_PORT)
        state.port = 0;
    if (state.port != NO_PORT && !state.flags.share)
        throng_set(state.client, THRONG_OPTION_PORT, (uint32_t)state.port);
    return consumer_run(state.client, &state.flags);
}

/* Continues after a failure, so that the other subscriptions are still removed. */
static void on_unsubscribe_event(struct throng *client, const struct throng_event *event, void *user) {
    static size_t failure_count;
    (void)client;
    (void)user;
    if (event->type != THRONG_EVENT_UNSUBSCRIBED || event->status == THRONG_ERR_CLOSED)
        return;
    failure_count += event->status != THRONG_OK;
    if (event->status != THRONG_OK)
        (state.filter_count == 1 ? connection_fail : cli_print_message)("cannot unsubscribe from %s: %s", event->topic,
                                                                        event->text);
    if (++state.response_count == state.filter_count && failure_count > 0)
        connection_fail("%zu of %zu subscriptions were ended", state.filter_count - failure_count, state.filter_count);
    else if (state.response_count == state.filter_count)
        connection_succeed();
}

int command_unsubscribe(int argc, char **argv) {
    uint64_t port = 0, timeout_ms = COMMAND_TIMEOUT_MS;
    const struct cli_option options[] = {
        {"port", "N", "the port of the mailbox that they fill (0)", .number = &port, .max = UINT32_MAX},
        {"timeout", "TIME", "fail after this long without a response (30s)", .number = &timeout_ms, .unit = UNIT_MILLIS,
         .min = 1, .max = COMMAND_MAX_TIMEOUT_MS},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "-p PROFILE unsubscribe FILTER... [OPTIONS]",
        .description =
            "Ends kept subscriptions. Give each filter exactly as it was subscribed. What is in the mailbox\n"
            "already stays there.\n",
        .examples = "  throng -p ingest.profile unsubscribe 'readings/#'\n",
        .options = options,
        .min_positionals = 1,
        .max_positionals = MAX_FILTERS,
    };
    int first_argument = cli_parse(&syntax, argc, argv);
    int exit_code = parse_filters(argv + first_argument, argc - first_argument);
    if (exit_code != CLI_OK || (exit_code = connection_create(on_unsubscribe_event, &state.client)) != CLI_OK)
        return exit_code;
    throng_set(state.client, THRONG_OPTION_TIMEOUT_MS, (uint32_t)timeout_ms);
    for (size_t i = 0; i < state.filter_count; i++) {
        enum throng_status status =
            throng_unsubscribe(state.client, (uint32_t)port, state.filters[i], THRONG_SUBSCRIBE_KEEP, 0);
        if (status != THRONG_OK)
            return connection_destroy(cli_report_error("%s", throng_status_text(status)));
    }
    return connection_run(CONNECTION_ONE_SHOT);
}

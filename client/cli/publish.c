/* throng publish: publishes messages to a topic. */
#include "client/cli/commands.h"
#include "client/cli/producer.h"
#include "common/bytes.h"

static struct {
    struct throng *client;
    const char *topic;
    bool retain, live, retry;
    uint64_t ttl_ms;
} state;

static enum throng_status publish_message(const void *payload, size_t length, uint64_t tag) {
    unsigned flags = state.retain ? THRONG_PUBLISH_RETAIN : state.live ? THRONG_PUBLISH_LIVE : 0;
    flags |= state.retry ? THRONG_PUBLISH_RETRY : 0U;
    return throng_publish(state.client, 0, state.topic, payload, length, (uint32_t)howmany(state.ttl_ms, 1000), flags,
                          tag);
}

static size_t get_max_payload(const struct throng *client) {
    return throng_max_publication(client, state.topic);
}

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    if (event->type == THRONG_EVENT_PUBLISHED) {
        producer_record_result(event->tag, NULL, NULL);
    } else if (event->type == THRONG_EVENT_UNCONFIRMED && event->refused > 0) {
        producer_settle_partial(event->tag, event->text);
    } else {
        producer_handle_event(client, event, user);
    }
}

int command_publish(int argc, char **argv) {
    uint64_t timeout_ms = COMMAND_TIMEOUT_MS;
    struct producer producer = {.send = publish_message, .get_max_payload = get_max_payload};
    const struct cli_option options[] = {
        PRODUCER_OPTIONS(producer),
        {"retain", NULL, "also deliver it to later subscribers; an empty message removes that value",
         .flag = &state.retain},
        {"live", NULL, "only for subscribers that are connected now; never waits for the disk", .flag = &state.live},
        {"ttl", "TIME", "drop a kept copy that is not read in this time (the relay's mail.ttl, 7d)",
         .number = &state.ttl_ms, .unit = UNIT_MILLIS, .min = 1, .max = UINT64_C(3650) * 24 * 3600 * 1000},
        {"retry", NULL, "until the timeout, wait for a relay that is away, or for backpressure to end",
         .flag = &state.retry},
        {"timeout", "TIME", "fail after this long without a response (30s)", .number = &timeout_ms, .unit = UNIT_MILLIS,
         .min = 1, .max = COMMAND_MAX_TIMEOUT_MS},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "-p PROFILE publish TOPIC [TEXT]",
        .description =
            "Publishes messages to whoever in the group subscribes to TOPIC, and exits 0 once the relay has\n"
            "accepted all of them, even if nobody does. If a full mailbox refuses a copy, it continues for the\n"
            "other subscribers and exits 1.\n"
            "\n" PRODUCER_HELP_TEXT,
        .examples = "  throng -p office.profile publish site/7/tariff 0.31 --retain\n"
                    "  throng -p office.profile publish site/7/tariff '' --retain\n"
                    "  read-sensor | throng -p meter.profile publish readings/meter-7 --live\n",
        .options = options,
        .min_positionals = 1,
        .max_positionals = 2,
    };
    int first_argument = cli_parse(&syntax, argc, argv);
    producer.destination = state.topic = argv[first_argument];
    producer.text = first_argument + 1 < argc ? argv[first_argument + 1] : NULL;
    if (throng_topic_problem(state.topic) != NULL)
        return cli_report_usage_error("the topic %s", throng_topic_problem(state.topic));
    if (state.live && (state.retain || state.ttl_ms != 0))
        return cli_report_usage_error("--live stores nothing, so it cannot go with --retain or --ttl");
    int exit_code = connection_create(on_event, &state.client);
    if (exit_code != CLI_OK)
        return exit_code;
    throng_set(state.client, THRONG_OPTION_TIMEOUT_MS, (uint32_t)timeout_ms);
    return producer_run(state.client, &producer, state.retry ? CONNECTION_ONE_SHOT_RETRY : CONNECTION_ONE_SHOT);
}

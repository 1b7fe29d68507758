/* throng-load capacity: measures how many clients a relay holds, and reports the limiting resource. */
#include "loadtest/commands.h"
#include "loadtest/load/flags.h"
#include "loadtest/report/stats.h"

enum { DEFAULT_MEMORY_BYTES = 256 << 20 };

struct capacity_result {
    uint64_t client_count;
    struct client_pool_limit limit;
    struct testbed_memory memory;
    double memory_budget;
};

static bool measure_capacity(struct target *target, const struct testbed_plan *plan, uint64_t max_clients,
                             struct capacity_result *capacity, struct error *error) {
    struct testbed testbed;
    bool ok = testbed_start(&testbed, target, plan, error) && testbed_ramp(&testbed, max_clients, error);
    if (ok)
        *capacity = (struct capacity_result){testbed.pool->client_count, testbed.pool->limit,
                                             testbed_measure_memory(&testbed), testbed.baseline.memory_budget};
    return testbed_stop(&testbed, ok, error);
}

static void print_json(const struct client_pool_options *pool, const struct capacity_result *capacity) {
    json_t *result =
        exit_if_null(json_pack("{ss ss sI ss ss sb so so so}", "suite", pool->suite->name, "transport",
                               client_pool_transport_names[pool->transport], "clients",
                               (json_int_t)capacity->client_count, "limited_by", capacity->limit.name, "limit",
                               capacity->limit.reason.text, "is_server_maximum", capacity->limit.is_server_limit,
                               "server_bytes_per_client", stats_number_to_json(capacity->memory.bytes_per_client),
                               "server_resident_bytes", stats_number_to_json(capacity->memory.resident_bytes),
                               "memory_budget", stats_number_to_json(capacity->memory_budget)));
    json_dumpf(result, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
    putchar('\n');
    json_decref(result);
}

static void print_text(const struct client_pool_options *pool, const struct capacity_result *capacity) {
    char a[TEXT_NUMBER_MAX], b[TEXT_NUMBER_MAX], c[TEXT_NUMBER_MAX];
    printf("The relay held and served %s %s clients under %s.\n", text_format_number((double)capacity->client_count, a),
           client_pool_transport_names[pool->transport], pool->suite->name);
    printf("Each cost it %s bytes. The process had %s MiB resident, of a budget of %s MiB.\n",
           text_format_number(capacity->memory.bytes_per_client, a),
           text_format_number(capacity->memory.resident_bytes / (1 << 20), b),
           text_format_number(capacity->memory_budget / (1 << 20), c));
    printf("Limited by %s: %s.\n", capacity->limit.name, capacity->limit.reason.text);
    if (!capacity->limit.is_server_limit)
        puts("This is not the relay's maximum: it may hold more.");
}

int command_capacity(int argc, char **argv) {
    uint64_t max_clients = CLIENT_POOL_MAX_CLIENTS;
    bool discard_keys = false;
    const struct cli_option options[] = {
        {"max-clients", "N", "stop the ramp at this many clients", .number = &max_clients, .min = 1,
         .max = CLIENT_POOL_MAX_CLIENTS},
        {"forget", NULL, "discard most clients' keys after probing them, to reduce the generator's memory",
         .flag = &discard_keys},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "capacity [OPTIONS]",
        .description =
            "Adds clients, probing each with a message, until a limit is reached. Then checks that all are\n"
            "still served, and reports the limit. The spawned relay's budget is 256M unless --memory is given.\n",
        .examples = "  throng-load capacity --suite scheme2 --memory 1G\n"
                    "  throng-load capacity --transport udp --memory 32M --json\n",
        .options = options,
    };
    struct flags flags;
    struct error error;
    if (!flags_parse(&flags, &syntax, argc, argv, &error))
        return cli_report_usage_error("%s", error.text);
    if (discard_keys && flags.plan.pool.transport != CLIENT_POOL_GATEWAY)
        return cli_report_usage_error("--forget needs --transport gateway");
    flags.plan.discard_keys = discard_keys;
    if (flags.plan.relay.memory == 0)
        flags.plan.relay.memory = DEFAULT_MEMORY_BYTES;
    process_catch_interrupts();
    struct target target;
    struct capacity_result capacity = {0};
    bool ok = target_open(&target, flags.dir, flags.authority, &error) &&
              measure_capacity(&target, &flags.plan, max_clients, &capacity, &error);
    target_close(&target);
    if (!ok)
        return cli_report_error("%s", error.text);
    if (flags.json)
        print_json(&flags.plan.pool, &capacity);
    else
        print_text(&flags.plan.pool, &capacity);
    return CLI_OK;
}

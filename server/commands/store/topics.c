/* throngd subscriptions and throngd retained. */
#include <errno.h>
#include <inttypes.h>

#include "server/admin/json_line.h"
#include "server/admin/store_rpc.h"
#include "server/base/directory.h"
#include "server/commands/client_list.h"
#include "server/commands/commands.h"
#include "server/commands/store_access.h"
#include "server/store/topics/listing.h"

#define SUBSCRIPTION_FORMAT "%-28s %-12s %.*s%s\n"
#define RETAINED_FORMAT "%-20s %-20s %8s %s\n"

struct topic_options {
    const char *directory, *group_text, *name_text;
    char group[NAME_BYTES], name[NAME_BYTES];
    struct byte_span filter; /* empty if none was given */
    bool json, remove;
    size_t count;
};

static void print_subscription(void *opaque, const struct subscription *subscription) {
    struct topic_options *flags = opaque;
    struct byte_span filter = subscription_get_filter(subscription);
    if ((flags->name_text != NULL && strcmp(flags->name, subscription->name) != 0) ||
        (flags->group_text != NULL && strcmp(flags->group, subscription->group) != 0) ||
        (flags->filter.length > 0 &&
         (filter.length != flags->filter.length || !byte_span_has_prefix(filter, flags->filter))))
        return;
    if (flags->count++ == 0 && !flags->json)
        printf(SUBSCRIPTION_FORMAT, "MAILBOX", "GROUP", 6, "FILTER", "");
    if (flags->json) {
        json_line_print(stdout, json_pack("{s:s, s:s, s:I, s:s%, s:b}", "name", subscription->name, "group",
                                          subscription->group, "port", (json_int_t)subscription->to.port, "filter",
                                          filter.data, filter.length, "not_own", subscription->excludes_own));
        return;
    }
    char address[NAME_BYTES + UNITS_TEXT_MAX];
    snprintf(address, sizeof address, "%s:%" PRIu32, subscription->name, subscription->to.port);
    printf(SUBSCRIPTION_FORMAT, address, subscription->group, (int)filter.length, (const char *)filter.data,
           subscription->excludes_own ? "  (not its own)" : "");
}

static void print_retained(void *opaque, const struct listed_retained *value) {
    struct topic_options *flags = opaque;
    char time[CREDENTIAL_TIME_BYTES], bytes[UNITS_TEXT_MAX];
    credential_format_time(value->time_ms / 1000, time);
    snprintf(bytes, sizeof bytes, "%zu", value->payload_bytes);
    if (flags->count++ == 0 && !flags->json)
        printf(RETAINED_FORMAT, "TIME", "PUBLISHER", "BYTES", "TOPIC");
    if (flags->json)
        json_line_print(stdout, json_pack("{s:s, s:s, s:s, s:I, s:s}", "topic", value->topic, "group", flags->group,
                                          "publisher", value->publisher, "bytes", (json_int_t)value->payload_bytes,
                                          "time", time));
    else
        printf(RETAINED_FORMAT, time, value->publisher, bytes, value->topic);
}

static int list_items(struct topic_options *flags, enum store_kind kind, const char *item_name) {
    struct error error;
    struct engine *store = directory_drop_privileges(directory_get_state_directory(flags->directory), &error)
                               ? command_open_store(flags->directory, &error)
                               : NULL;
    if (store == NULL)
        return cli_report_error("%s", error.text);
    bool ok = kind == STORE_REMOVE_SUBSCRIPTIONS
                  ? store_list_subscriptions(store, print_subscription, flags, &error)
                  : store_list_retained(store, name_hash(flags->group, ""),
                                        flags->filter.length > 0 ? flags->filter : byte_span_from_string("#"),
                                        print_retained, flags, &error);
    store->ops->close(store);
    if (!ok)
        return cli_report_error("%s", error.text);
    if (fflush(stdout) != 0 || ferror(stdout))
        return cli_report_error("cannot write to standard output: %s", strerror(errno));
    if (flags->count == 0 && !flags->json)
        cli_print_message("found no %s", item_name);
    return CLI_OK;
}

static int remove_items(const struct topic_options *flags, enum store_kind kind, const char *item_name) {
    const struct store_request store_request = {.kind = kind,
                                                .group = name_hash(flags->group, ""),
                                                .sender = name_hash(flags->group, flags->name),
                                                .body = flags->filter};
    uint8_t response[REMOVED_BYTES];
    uint64_t removed = 0;
    struct error error;
    do {
        if (!store_rpc_execute(flags->directory, &store_request, response, sizeof response, &error))
            return removed == 0 ? cli_report_error("%s", error.text)
                                : cli_report_error("stopped after removing %" PRIu64 ": %s", removed, error.text);
        removed += load_be32(response);
    } while (load_be32(response) > 0);
    cli_print_message("removed %" PRIu64 " %s%s in group %s", removed, item_name, removed == 1 ? "" : "s",
                      flags->group);
    return CLI_OK;
}

/* Validates the options, then lists or removes the matching items. `filter` is NULL if none was given. Returns an exit
 * code. */
static int list_or_remove_items(struct topic_options *flags, const char *filter, enum store_kind kind,
                                const char *item_name) {
    flags->filter = byte_span_from_string(filter != NULL ? filter : "");
    const char *reason = filter != NULL ? filter_get_error(flags->filter) : NULL;
    if (reason != NULL)
        return cli_report_usage_error("the filter %s", reason);
    if (!parse_name_option("group", flags->group_text != NULL ? flags->group_text : NAME_DEFAULT_GROUP, flags->group) ||
        (flags->name_text != NULL && !parse_name_option("name", flags->name_text, flags->name)))
        return CLI_USAGE;
    return flags->remove ? remove_items(flags, kind, item_name) : list_items(flags, kind, item_name);
}

int command_subscriptions(int argc, char **argv) {
    struct topic_options flags = {0};
    const struct cli_option options[] = {
        OPTION_DIRECTORY(flags.directory),
        {"name", "NAME", "only this name's", .text = &flags.name_text},
        {"group", "GROUP", "only in this group; without it, --remove uses the group default",
         .text = &flags.group_text},
        {"json", NULL, "print JSON lines", .flag = &flags.json},
        {"remove", NULL, "make the running relay remove them; needs --name", .flag = &flags.remove},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "subscriptions [FILTER] --dir DIR [--name NAME] [--group GROUP] [--json] [--remove]",
        .description =
            "Lists kept subscriptions, or those with exactly that filter. Removing one leaves the copies that are\n"
            "already in its mailbox; throngd purge drops those.\n",
        .examples = "  throngd subscriptions --dir relay\n"
                    "  throngd subscriptions 'site/#' --dir relay --name meter-7 --remove\n",
        .options = options,
        .max_positionals = 1,
    };
    int argument_index = cli_parse(&syntax, argc, argv);
    if (flags.remove && flags.name_text == NULL)
        return cli_report_usage_error("--remove needs --name, to select whose subscriptions");
    return list_or_remove_items(&flags, argument_index < argc ? argv[argument_index] : NULL, STORE_REMOVE_SUBSCRIPTIONS,
                                "kept subscription");
}

int command_retained(int argc, char **argv) {
    struct topic_options flags = {0};
    const struct cli_option options[] = {
        OPTION_DIRECTORY(flags.directory),
        {"group", "GROUP", "the topics' group (default)", .text = &flags.group_text},
        {"json", NULL, "print JSON lines", .flag = &flags.json},
        {"remove", NULL, "make the running relay remove them; needs FILTER", .flag = &flags.remove},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "retained [FILTER] --dir DIR [--group GROUP] [--json] [--remove]",
        .description =
            "Lists one group's retained values, or those whose topics match the filter. It shows no payloads.\n",
        .examples = "  throngd retained --dir relay\n"
                    "  throngd retained 'site/7/#' --dir relay --remove\n",
        .options = options,
        .max_positionals = 1,
    };
    int argument_index = cli_parse(&syntax, argc, argv);
    if (flags.remove && argument_index == argc)
        return cli_report_usage_error("--remove needs a filter; '#' matches every topic");
    return list_or_remove_items(&flags, argument_index < argc ? argv[argument_index] : NULL, STORE_REMOVE_RETAINED,
                                "retained value");
}

#include <string.h>

#include "server/commands/client_list.h"
#include "server/commands/commands.h"
#include "server/commands/nodes.h"

#define ROW_FORMAT "%-28s %-12s %-9s %-16s %8s %-21s %7s %8s %s\n"

struct listing {
    bool json, all_nodes;
    const char *request;
    size_t count;
};

static const char *get_string_field(json_t *client, const char *key) {
    const char *text = json_string_value(json_object_get(client, key));
    return text != NULL ? text : "";
}

static const char *format_integer_field(json_t *client, const char *key, char text[UNITS_TEXT_MAX]) {
    return units_format(UNIT_COUNT, (uint64_t)json_integer_value(json_object_get(client, key)), text);
}

static void print_row(json_t *client) {
    char address[NAME_BYTES + UNITS_TEXT_MAX], port[UNITS_TEXT_MAX], sessions[UNITS_TEXT_MAX], idle[UNITS_TEXT_MAX],
        queued[UNITS_TEXT_MAX];
    bool has_port = json_is_integer(json_object_get(client, "port"));
    snprintf(address, sizeof address, "%s:%s", get_string_field(client, "name"),
             has_port ? format_integer_field(client, "port", port) : "*");
    snprintf(idle, sizeof idle, "%llds", json_integer_value(json_object_get(client, "idle_ms")) / 1000);
    printf(ROW_FORMAT, address, get_string_field(client, "group"), get_string_field(client, "transport"),
           get_string_field(client, "suite"), format_integer_field(client, "sessions", sessions),
           get_string_field(client, "from"), idle, format_integer_field(client, "queued_bytes", queued),
           get_string_field(client, "expires"));
}

static void print_session(void *opaque, json_t *object) {
    struct listing *listing = opaque;
    if (json_object_get(object, "done") != NULL)
        return;
    bool is_first = listing->count++ == 0;
    if (listing->json) {
        fputs(is_first ? "[\n" : ",\n", stdout);
        json_dumpf(object, stdout, JSON_COMPACT);
        return;
    }
    if (is_first && listing->all_nodes)
        printf(NODE_COLUMN_FORMAT, "NODE");
    if (is_first)
        printf(ROW_FORMAT, "ADDRESS", "GROUP", "TRANSPORT", "SUITE", "SESSIONS", "FROM", "IDLE", "QUEUED", "EXPIRES");
    if (listing->all_nodes)
        printf(NODE_COLUMN_FORMAT, get_string_field(object, "node"));
    print_row(object);
}

static bool list_node_sessions(void *listing, const struct target_node *node, struct error *error) {
    return node_send_request(node, ((struct listing *)listing)->request, print_session, listing, error);
}

int command_sessions(int argc, char **argv) {
    const char *directory = NULL, *name_filter = NULL;
    struct listing listing = {0};
    const struct cli_option options[] = {
        OPTION_DIRECTORY(directory),
        {"name", "NAME", "only this name, in any group", .text = &name_filter},
        OPTION_ALL_NODES(listing.all_nodes),
        {"json", NULL, "print one JSON array", .flag = &listing.json},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "sessions --dir DIR [--name NAME] [--all-nodes] [--json]",
        .description =
            "Lists the clients connected to the running relay. A gateway is one line, with its number of sessions.\n",
        .examples = "  throngd sessions --dir relay\n"
                    "  throngd sessions --dir relay --name alice --json\n",
        .options = options,
    };
    cli_parse(&syntax, argc, argv);
    char name[NAME_BYTES] = "", request[2 * NAME_BYTES];
    if (name_filter != NULL && !parse_name_option("name", name_filter, name))
        return CLI_USAGE;
    snprintf(request, sizeof request, "sessions%s%s", name_filter != NULL ? " " : "", name);
    struct error error;
    listing.request = request;
    enum nodes_result result = nodes_for_each(directory, listing.all_nodes, list_node_sessions, &listing, &error);
    if (result == NODES_FAILED)
        return cli_report_error("%s", error.text);
    if (listing.json)
        puts(listing.count > 0 ? "\n]" : "[]");
    else if (listing.count == 0 && result == NODES_ALL_RESPONDED)
        cli_print_message("no client%s is connected", name_filter != NULL ? " of that name" : "");
    return result == NODES_ALL_RESPONDED ? CLI_OK : cli_report_error("%s", error.text);
}

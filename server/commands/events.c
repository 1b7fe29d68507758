#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/units.h"
#include "server/base/directory.h"
#include "server/commands/client_list.h"
#include "server/commands/commands.h"
#include "server/commands/nodes.h"
#include "server/events/event.h"

#define ROW_FORMAT "%-24s %-9s %-24s %-12s %-21s"

enum { FOLLOW_POLL_MS = 200 };

struct listing {
    bool json, all_nodes;
    const char *name;
    size_t count;
    json_t *pending_events; /* not yet printed */
    json_t *last_responses; /* each node's last final object, keyed by its run ID */
    char current_run_id[UNITS_TEXT_MAX];
    json_int_t dropped, nameless_count; /* in the latest responses */
    bool lacks_file;                    /* a node that dropped events has no events.file */
};

static const char *get_string_field(json_t *event, const char *key) {
    const char *text = json_string_value(json_object_get(event, key));
    return text != NULL ? text : "-";
}

static json_int_t get_integer_field(json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

/* Prints one table row. A refusal also gets its cause and its fix. */
static void print_row(json_t *event) {
    char name[2 * NAME_BYTES];
    const char *label = json_string_value(json_object_get(event, "reason"));
    bool is_unauthenticated =
        json_is_string(json_object_get(event, "name")) && !json_is_true(json_object_get(event, "proved"));
    snprintf(name, sizeof name, "%s%s", get_string_field(event, "name"), is_unauthenticated ? " (not proved)" : "");
    printf(ROW_FORMAT " %s", get_string_field(event, "time"), get_string_field(event, "event"), name,
           get_string_field(event, "group"), get_string_field(event, "source"), label != NULL ? label : "-");
    if (json_object_get(event, "request") != NULL)
        printf(" (%s)", get_string_field(event, "request"));
    const char *explanation = event_explain_refusal(event);
    if (explanation != NULL)
        printf(": %s", explanation);
    if (get_integer_field(event, "repeats") > 0)
        printf(" (and %lld similar before it)", get_integer_field(event, "repeats"));
    putchar('\n');
}

static void on_response_object(void *opaque, json_t *object) {
    struct listing *listing = opaque;
    if (json_object_get(object, "done") == NULL) {
        json_array_append(listing->pending_events, object);
        return;
    }
    json_object_set(listing->last_responses, listing->current_run_id, object);
    listing->dropped += get_integer_field(object, "dropped");
    listing->nameless_count += get_integer_field(object, "nameless");
    listing->lacks_file |=
        get_integer_field(object, "dropped") > 0 && !json_is_true(json_object_get(object, "has_file"));
    if (json_is_true(json_object_get(object, "disk_failed")))
        cli_print_message("warning: older refusals are missing: the relay cannot read " DIRECTORY_REFUSALS
                          "; see its log");
}

static bool query_node(void *opaque, const struct target_node *node, struct error *error) {
    struct listing *listing = opaque;
    char request[2 * NAME_BYTES];
    snprintf(listing->current_run_id, sizeof listing->current_run_id, "%lld", node->run_id);
    json_t *previous_response = json_object_get(listing->last_responses, listing->current_run_id);
    snprintf(request, sizeof request, "events %lld %lld %s", get_integer_field(previous_response, "run"),
             get_integer_field(previous_response, "last"), listing->name);
    return node_send_request(node, request, on_response_object, listing, error);
}

static int compare_by_time(const void *left, const void *right, void *pending_events) {
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    int order = strcmp(get_string_field(json_array_get(pending_events, a), "time"),
                       get_string_field(json_array_get(pending_events, b), "time"));
    return order != 0 ? order : (a > b) - (a < b);
}

static void print_event(struct listing *listing, json_t *event) {
    if (listing->json) {
        json_dumpf(event, stdout, JSON_COMPACT);
        putchar('\n');
        return;
    }
    if (listing->count == 0 && listing->all_nodes)
        printf(NODE_COLUMN_FORMAT, "NODE");
    if (listing->count++ == 0)
        printf(ROW_FORMAT " REASON\n", "TIME", "EVENT", "NAME", "GROUP", "SOURCE");
    if (listing->all_nodes)
        printf(NODE_COLUMN_FORMAT, get_string_field(event, "node"));
    print_row(event);
}

static bool print_events(struct listing *listing, struct error *error) {
    size_t count = json_array_size(listing->pending_events), *order = calloc(count + 1, sizeof *order);
    if (order == NULL)
        return error_set(error, "out of memory");
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    if (listing->all_nodes)
        qsort_r(order, count, sizeof *order, compare_by_time, listing->pending_events);
    for (size_t i = 0; i < count; i++)
        print_event(listing, json_array_get(listing->pending_events, order[i]));
    free(order);
    json_array_clear(listing->pending_events);
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           error_set(error, "cannot write to standard output: %s", strerror(errno));
}

static enum nodes_result fetch_and_print_events(const char *directory, struct listing *listing, struct error *error) {
    listing->dropped = listing->nameless_count = 0;
    enum nodes_result result = nodes_for_each(directory, listing->all_nodes, query_node, listing, error);
    if (result == NODES_FAILED || !print_events(listing, error))
        return NODES_FAILED;
    if (listing->dropped > 0)
        cli_print_message("%lld events%s were evicted from memory; %s", listing->dropped,
                          listing->name[0] != '\0' ? ", of any name," : "",
                          listing->lacks_file ? "events.file is not set; set it to record later ones"
                                              : "see events.file");
    return result;
}

/* Sleeps for FOLLOW_POLL_MS, and raises SIGPIPE if the reader of standard output has closed it, even with nothing to
 * write. */
static void wait_poll_interval(void) {
    if (poll(&(struct pollfd){.fd = STDOUT_FILENO}, 1, FOLLOW_POLL_MS) > 0)
        raise(SIGPIPE);
}

int command_events(int argc, char **argv) {
    const char *directory = NULL, *name_filter = NULL;
    struct listing listing = {0};
    bool follow = false;
    const struct cli_option options[] = {
        OPTION_DIRECTORY(directory),
        {"name", "NAME", "only this name, in any group", .text = &name_filter},
        {"follow", NULL, "keep printing new events as they happen", .flag = &follow, .short_name = 'f'},
        OPTION_ALL_NODES(listing.all_nodes),
        {"json", NULL, "print one JSON object per line", .flag = &listing.json},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "events --dir DIR [--name NAME] [--follow] [--all-nodes] [--json]",
        .description =
            "Lists the running relay's recent connections, disconnections, refusals, denied requests and mailbox\n"
            "overflows. With --name it includes that name's last refusals, however old. A name is \"not proved\"\n"
            "if its credential could not be verified, so anyone may have claimed it.\n",
        .examples = "  throngd events --dir relay --name meter-7\n"
                    "  throngd events --dir relay --follow --json\n",
        .options = options,
    };
    cli_parse(&syntax, argc, argv);
    char name[NAME_BYTES] = "";
    if (name_filter != NULL && !parse_name_option("name", name_filter, name))
        return CLI_USAGE;
    struct error error;
    listing.name = name;
    listing.pending_events = json_array();
    listing.last_responses = json_object();
    enum nodes_result result = fetch_and_print_events(directory, &listing, &error);
    if (result == NODES_ALL_RESPONDED && !listing.json && listing.count == 0 && !follow)
        cli_print_message("there is no recent event%s", name_filter != NULL ? " of that name" : "");
    if (result != NODES_FAILED && name_filter != NULL && listing.nameless_count > 0)
        cli_print_message("%lld refusals have no name, as with a wrong relay key; omit --name to see them",
                          listing.nameless_count);
    for (enum nodes_result previous_result = NODES_ALL_RESPONDED; result != NODES_FAILED && follow;) {
        if (result == NODES_SOME_UNRESPONSIVE && previous_result == NODES_ALL_RESPONDED)
            cli_print_message("warning: %s", error.text);
        previous_result = result;
        wait_poll_interval();
        result = fetch_and_print_events(directory, &listing, &error);
    }
    json_decref(listing.pending_events);
    json_decref(listing.last_responses);
    return result == NODES_ALL_RESPONDED ? CLI_OK : cli_report_error("%s", error.text);
}

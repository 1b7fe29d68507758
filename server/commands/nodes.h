/* Sends a listing command's request to the local node, or with --all-nodes to every node. */
#ifndef THRONG_SERVER_COMMANDS_NODES_H
#define THRONG_SERVER_COMMANDS_NODES_H

#include <jansson.h>

#include "common/error.h"

#define OPTION_ALL_NODES(variable)                                                                                     \
    {"all-nodes", NULL, "query every node of the relay, and label each line with its node", .flag = &(variable)}

#define NODE_COLUMN_FORMAT "%-21s "

struct target_node {
    const char *directory;
    char name[128];     /* empty without --all-nodes */
    json_int_t run_id;  /* identifies this start of the node */
    json_int_t peer_id; /* 0 for the local node */
};

/* Calls control_send_request for `node`, through the local relay. If `node` has a name, adds it as "node" to each
 * object but the final one. */
bool node_send_request(const struct target_node *node, const char *request,
                       void (*on_object)(void *context, json_t *object), void *context, struct error *error);

enum nodes_result { NODES_ALL_RESPONDED, NODES_SOME_UNRESPONSIVE, NODES_FAILED };

/* Calls `visit` for the node in `directory` and, with `all_nodes`, for each of its peers. Returns NODES_FAILED if the
 * local node fails, and NODES_SOME_UNRESPONSIVE if a peer does; both set `error`. */
enum nodes_result nodes_for_each(const char *directory, bool all_nodes,
                                 bool (*visit)(void *context, const struct target_node *node, struct error *error),
                                 void *context, struct error *error);

#endif

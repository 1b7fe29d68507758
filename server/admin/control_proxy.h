/* Proxies read-only control requests from a local command to another node's control socket. It adds two requests:
 *
 *   "node"             this node's name and run ID, and a peer ID for each of the other nodes
 *   "on N REQUEST"     peer N's response to "node", "sessions ...", "events ..." or "last-seen" */
#ifndef THRONG_SERVER_ADMIN_CONTROL_PROXY_H
#define THRONG_SERVER_ADMIN_CONTROL_PROXY_H

#include <jansson.h>

#include "common/list.h"
#include "server/node/node.h"

struct control_proxy {
    struct node *node; /* NULL unless started with a cluster */
    uv_async_t receiver;
    struct list requests;
    uint32_t last_token;
};

/* Starts the proxy if `node` has a cluster. `*proxy` must be zeroed, and must not move until the loop has run after
 * control_proxy_stop. */
void control_proxy_start(struct control_proxy *proxy, uv_loop_t *loop, struct node *node);

/* Cancels the requests in progress. Does nothing unless `proxy` was started. */
void control_proxy_stop(struct control_proxy *proxy);

/* Returns the response to the "node" request, as a new JSON object. */
json_t *control_proxy_describe_node(struct node *node);

/* If `request` is for another node, forwards it and returns true. The response is written to a duplicate of
 * `client_fd`. */
bool control_proxy_forward(struct control_proxy *proxy, const char *request, int client_fd);

#endif

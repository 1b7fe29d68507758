/* One running relay process: owns the config snapshot, the store and the workers, and applies reloads to them. Main
 * thread only. */
#ifndef THRONG_SERVER_NODE_NODE_H
#define THRONG_SERVER_NODE_NODE_H

#include "server/cluster/cluster.h"
#include "server/identity/ticket_file.h"
#include "server/node/node_updates.h"
#include "server/store/store.h"

struct node {
    const char *directory;
    const struct cli_list *overrides;
    struct config_snapshot *config;
    struct store *store; /* NULL if disabled, or opened by another node */
    struct relay *relay;
    struct cluster *cluster; /* NULL without a backplane */
    struct tickets tickets;
    struct ticket_file ticket_file;
    uint64_t ticket_epoch; /* the epoch that the sessions were last checked against */
    uv_timer_t ticket_timer;
    struct node_updates updates;
    const char *startup_blocker; /* static text for what the node waits for before it admits clients; then NULL */
    uint64_t started_us;
    uint64_t reload_count, reload_failure_count;
    bool last_reload_failed;
};

/* Starts the store, the workers and the cluster. The caller sets `directory`, `overrides` and `config` in `*node`
 * first, and calls node_stop and node_free even on failure. */
bool node_start(struct node *node, uv_loop_t *loop, struct error *error);

/* Reloads the whole config snapshot, and logs and counts the result. On failure the previous snapshot stays in
 * effect. */
bool node_reload(struct node *node, struct error *error);

/* Reloads only the revocation list. A failure is logged and counted, and the previous list stays in effect. */
bool node_reload_revocations(struct node *node, struct error *error);

/* Reloads only the renewals file. A failure is logged and counted, and the previous renewals stay in effect. */
bool node_reload_renewals(struct node *node, struct error *error);

/* Puts `revocations` into effect. Takes ownership of it, even on failure, which is logged and counted. */
bool node_apply_revocations(struct node *node, struct revocations *revocations, struct error *error);

/* Drains the connections and leaves the cluster. The event loop must then run to completion before node_free. */
void node_stop(struct node *node);

/* Closes the store and frees what `node` owns, but not `node` itself. */
void node_free(struct node *node);

#endif

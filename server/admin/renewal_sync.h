/* Synchronises this node's renewals with the store's, and so with those of every other node. Main thread only.
 *
 * It polls the store twice a second for new renewals. Once it has them all, any difference between the two digests
 * means that the store lacks some, and it uploads its own. */
#ifndef THRONG_SERVER_ADMIN_RENEWAL_SYNC_H
#define THRONG_SERVER_ADMIN_RENEWAL_SYNC_H

#include "server/node/node.h"

struct renewal_sync;

/* Allocates `*sync` and starts polling. `*sync` is left unchanged without a backplane or with the store disabled.
 * Returns false if allocation fails. */
bool renewal_sync_start(uv_loop_t *loop, struct node *node, struct renewal_sync **sync);

/* Polls the store now, unless a request or a merge is in progress, and clears any earlier failure. Accepts NULL. */
void renewal_sync_refresh(struct renewal_sync *sync);

/* Returns whether there is nothing left to exchange, or a retry is pending, since renewal_sync_refresh. Accepts NULL.
 */
bool renewal_sync_is_settled(const struct renewal_sync *sync);

/* Returns whether the node has applied all that the store held at some time since the start. Also true if there is no
 * store: `sync` is NULL, or the store belongs to one node, and the last request since renewal_sync_refresh failed. */
bool renewal_sync_has_merged(const struct renewal_sync *sync);

/* Stops polling; call it before node_stop. Accepts NULL. */
void renewal_sync_stop(struct renewal_sync *sync);

/* Frees `sync`, once the node has stopped and the loop has run. Accepts NULL. */
void renewal_sync_free(struct renewal_sync *sync);

#endif

/* The store's replica of the manifest, in the row "manifest" of TABLE_HEADER: reset_us and version of each replicated
 * entry, in 8 bytes each. It detects a rollback of the state files that included the manifest itself. */
#ifndef THRONG_SERVER_STORE_CREDENTIALS_MANIFEST_REPLICA_H
#define THRONG_SERVER_STORE_CREDENTIALS_MANIFEST_REPLICA_H

#include "server/base/manifest.h"
#include "server/store/engine/engine.h"

/* Replaces each entry of *manifest for which the replica is newer. Call it in a transaction. Returns a result code. */
int manifest_replica_load(struct engine *engine, struct manifest *manifest);

/* Replaces each entry of the replica for which `manifest` is newer, and sets *is_stale if the replica is newer for any.
 * Call it in a write transaction. Returns a result code. */
int manifest_replica_save(struct engine *engine, const struct manifest *manifest, bool *is_stale);

#endif

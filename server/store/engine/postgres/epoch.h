/* Fencing. Each takeover of the store begins an epoch: a value of throng_store.takeovers that no other leader has had.
 * A leader's transaction succeeds only while the database is at that leader's own commit_position, so a deposed leader
 * neither writes nor responds from its cache, even if the advisory lock has failed to exclude it.
 *
 * throng_epochs has the final position of each recent epoch, which shows whether an observed commit is still present.
 *
 * Functions that return false leave the error in database->last_error. */
#ifndef THRONG_SERVER_STORE_ENGINE_POSTGRES_EPOCH_H
#define THRONG_SERVER_STORE_ENGINE_POSTGRES_EPOCH_H

#include "server/store/engine/postgres/database.h"
#include "server/store/engine/postgres/watermark.h"

/* Prepares the statements of epoch_make_read_fence and epoch_make_commit_fence. */
bool epoch_prepare_statements(struct database *database);

/* Reports a rollback if the database lacks the commit in `watermark`, then advances it to the latest commit. */
bool epoch_check_watermark(struct database *database, struct watermark *watermark);

/* Commits a new epoch, which fences every earlier leader, and sets *position to its start. The previous leader's last
 * commit may be visible without having reached the synchronous standby; it has once this returns true. */
bool epoch_begin(struct database *database, struct commit_position *position);

/* Storage for a fence's parameters. It must outlive the statement. */
struct fence_parameters {
    uint8_t epoch[8], commit_count[8], last_number[8], requires_standby;
};

/* Returns a statement that fails, and sets database->is_fenced, unless the database is at `position`. */
struct statement epoch_make_read_fence(struct commit_position position, struct fence_parameters *parameters);

/* Returns the first statement of a commit. It fails, and sets database->is_fenced, if the database is not at the epoch
 * and commit_count of `position`, or if `requires_standby` is true and the commit would wait for no standby. Otherwise
 * it increments commit_count, stores position.last_number, and blocks takeovers until the transaction ends. */
struct statement epoch_make_commit_fence(struct commit_position position, bool requires_standby,
                                         struct fence_parameters *parameters);

#endif

/* An immutable snapshot of everything that the relay reads from its directory. A reload creates a new one. */
#ifndef THRONG_SERVER_CONFIG_SNAPSHOT_H
#define THRONG_SERVER_CONFIG_SNAPSHOT_H

#include "server/config/settings.h"
#include "server/credentials/renewals.h"

enum { CONFIG_MAX_RELAY_KEYS = 4 };

struct revocations;
struct tickets;

struct config_snapshot {
    struct settings settings;
    struct authorities authorities;
    size_t relay_key_count;
    struct keypair relay_keys[CONFIG_MAX_RELAY_KEYS]; /* the current key first */
    struct revocations *revocations;
    struct renewals *renewals;
    struct tickets *tickets;       /* borrowed from the node, and mutable under its own lock; or NULL */
    struct textfile settings_text; /* retained so that a reload can detect truncation */
};

/* Loads the settings, keys, authorities, renewals and revocations from `directory`. `current` is the snapshot to be
 * replaced, or NULL. Returns NULL with `error` set on failure. */
struct config_snapshot *config_load(const char *directory, const struct cli_list *overrides,
                                    const struct config_snapshot *current, struct error *error);

/* Returns a copy of `current` with `revocations`, or NULL. Takes ownership of `revocations` even on failure. */
struct config_snapshot *config_copy_with_revocations(const struct config_snapshot *current,
                                                     struct revocations *revocations, struct error *error);

/* Returns a copy of `current` with only the renewals reloaded, or NULL with `error` set. */
struct config_snapshot *config_reload_renewals(const char *directory, const struct config_snapshot *current,
                                               struct error *error);

/* Wipes the keys and frees `config`. Accepts NULL. */
void config_free(struct config_snapshot *config);

/* Calls `warn` for each setting or environment variable that is valid but probably a mistake. */
void config_report_warnings(const char *directory, const struct config_snapshot *config,
                            void (*warn)(const char *text));

/* Reads only throngd.conf, for commands that need no key. */
bool config_read_settings(const char *directory, const struct cli_list *overrides, struct settings *settings,
                          struct error *error);

/* Returns whether the credential of `group` and `name` (a name_hash) issued at `issued_us` is revoked. Any thread. */
bool config_is_revoked(const struct config_snapshot *config, const char *group, uint64_t name, uint64_t issued_us);

/* Returns whether the authenticated `*credential` may have a session now; if not, sets `refusal`. If a renewal
 * supersedes it, replaces `*credential` with the renewal, sets `*renewed`, and checks the renewal instead. The
 * authority stays the one that the client presented, since retiring that one would lock the client out. Any thread. */
bool config_authorize_credential(const struct config_snapshot *config, struct credential *credential, bool *renewed,
                                 struct refusal *refusal);

/* Calls renewals_find and verifies the result. A renewal that no trusted authority signed is logged and gives
 * RENEWAL_NONE. */
enum renewal_lookup_result config_find_renewal(const struct config_snapshot *config, const struct renewal_query *query,
                                               struct credential *credential);

#endif

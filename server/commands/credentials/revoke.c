#include <stdlib.h>
#include <string.h>

#include "common/bytes.h"
#include "common/clock.h"
#include "server/admin/control.h"
#include "server/commands/client_list.h"
#include "server/commands/commands.h"
#include "server/commands/credentials/issuing.h"
#include "server/commands/signals.h"
#include "server/credentials/last_seen.h"

enum { MAX_LISTED_GROUPS = 8 };

/* The groups, other than its own, that have a client with the name of `client`. */
struct other_groups {
    const struct named_client *client;
    size_t count;
    char names[MAX_LISTED_GROUPS][NAME_BYTES];
};

static void add_other_group(struct other_groups *groups, const char *group) {
    if (group == nullptr || strcmp(group, groups->client->group) == 0 || groups->count == MAX_LISTED_GROUPS)
        return;
    for (size_t i = 0; i < groups->count; i++)
        if (strcmp(groups->names[i], group) == 0)
            return;
    snprintf(groups->names[groups->count++], NAME_BYTES, "%s", group);
}

static void add_session_group(void *groups, json_t *session) {
    add_other_group(groups, json_string_value(json_object_get(session, "group")));
}

static bool add_registered_group(void *groups, struct credential_db_entry *entry, struct error *) {
    add_other_group(groups, entry->credential.group);
    return true;
}

/* Searches the credential database and the running relay's sessions. The result is only a hint, so errors are
 * ignored. */
static struct other_groups find_other_groups(const char *directory, const struct named_client *client) {
    struct other_groups groups = {.client = client};
    struct credential_db_query query = {.name = client->name, .expires_by_s = UINT32_MAX};
    struct dbfile credential_db = {};
    struct error ignored;
    if (credential_db_open(&credential_db, directory, DBFILE_READ_NOWAIT, &ignored))
        credential_db_for_each(&credential_db, &query, add_registered_group, &groups, &ignored);
    dbfile_close(&credential_db);
    char request[sizeof "sessions " + NAME_BYTES];
    snprintf(request, sizeof request, "sessions %s", client->name);
    if (directory_is_served(directory))
        control_send_request(directory, request, add_session_group, &groups, &ignored);
    return groups;
}

/* The state of one revoke command. */
struct revoke_state {
    const char *directory;
    struct client_list_source source;
    bool force;
    struct client_list names;
    struct revocation *revocations; /* one for each name */
    struct dbfile credential_db, last_seen_db;
};

/* Sets *found to whether name `index` was enrolled here or has connected. Extends its revocation over a registered
 * credential that a faster clock has dated in the future. */
static bool find_client(struct revoke_state *state, size_t index, bool *found, struct error *error) {
    struct revocation *revocation = &state->revocations[index];
    uint64_t hash = name_hash(revocation->group, revocation->name);
    struct credential_db_entry entry;
    if (!credential_db_find_by_hash(&state->credential_db, hash, &entry, found, error) ||
        (!*found && !credential_db_find_removed(&state->credential_db, hash, &entry.credential, found, error)))
        return false;
    if (*found)
        revocation->until_us = MAX(revocation->until_us, entry.credential.issued_us);
    if (*found || state->force)
        return true;
    /* A node that did not enrol a client may still have seen it. */
    if (state->last_seen_db.handle == nullptr) {
        control_wait_for_last_seen(state->directory);
        if (!last_seen_db_open(&state->last_seen_db, state->directory, DBFILE_READ, error))
            return false;
    }
    return last_seen_db_find(&state->last_seen_db, hash, &(struct last_seen_row){}, found, error);
}

static bool report_unknown_client(const struct revoke_state *state, const struct named_client *client,
                                  struct error *error) {
    struct other_groups groups = find_other_groups(state->directory, client);
    error_format(error, "%s is not enrolled in group %s; %s", client->name, client->group,
                 groups.count > 0 ? "to revoke the client of that name, add"
                                  : "check the spelling and --group, or add --force if it was enrolled elsewhere");
    for (size_t i = 0; i < groups.count; i++) {
        size_t length = strlen(error->text);
        snprintf(error->text + length, sizeof error->text - length, "%s --group %s", i > 0 ? " or" : "",
                 groups.names[i]);
    }
    return client_list_prefix_error(&state->source, client, error);
}

/* Fails on an unknown name, unless --force was given. An unreadable credential database never prevents a revocation. */
static bool check_clients(struct revoke_state *state, struct error *error) {
    bool is_read = credential_db_open(&state->credential_db, state->directory, DBFILE_READ_NOWAIT, error), found = true;
    size_t index = 0;
    while (is_read && (found || state->force) && index < state->names.count)
        is_read = find_client(state, index++, &found, error);
    dbfile_close(&state->last_seen_db);
    dbfile_close(&state->credential_db);
    if (!is_read)
        cli_print_message("warning: the names were not checked against register.db: %s", error->text);
    return !is_read || found || state->force || report_unknown_client(state, &state->names.items[index - 1], error);
}

static bool save_revocations(struct revoke_state *state, struct error *error) {
    if (!path_exists(directory_join_path(state->directory, DIRECTORY_AUTHORITIES).text))
        return error_set(error, "%s is not a relay's directory; check --dir", state->directory);
    if (!state->force && !issuing_is_relay_directory(state->directory))
        return error_set(error,
                         "%s has no " DIRECTORY_RELAY_KEY ", so no relay reads its revocations; run this on the relay",
                         state->directory);
    state->revocations = calloc(state->names.count, sizeof *state->revocations);
    if (state->revocations == nullptr)
        return error_set(error, "out of memory");
    uint64_t now_us = clock_wall_us();
    for (size_t i = 0; i < state->names.count; i++)
        state->revocations[i] = issuing_make_revocation(&state->names.items[i], now_us);
    if (!issuing_import_manifest_replica(state->directory, error) || !check_clients(state, error) ||
        !directory_acquire_write_lock(directory_get_state_directory(state->directory), error))
        return false;
    signals_defer();
    bool saved = revocations_append(state->directory, state->revocations, state->names.count, error);
    signals_resume();
    return saved;
}

static int revoke_names(struct revoke_state *state) {
    struct error error;
    if (!save_revocations(state, &error))
        return cli_report_error("nothing was revoked: %s", error.text);
    bool is_serving = directory_is_served(state->directory);
    if (is_serving && !control_send_request(state->directory, "revocations", NULL, NULL, &error))
        return cli_report_error("the revocation is saved, but the relay has not applied it: %s", error.text);
    control_flush_to_store(state->directory);
    char text[CLIENT_LIST_TEXT_BYTES];
    cli_print_message("revoked %s%s", client_list_describe(state->names.items, state->names.count, text),
                      is_serving ? "" : "; no relay is running here, so it applies from the next start");
    if (state->names.count > 1)
        return CLI_OK;
    struct other_groups groups = find_other_groups(state->directory, state->names.items);
    for (size_t i = 0; i < groups.count; i++)
        cli_print_message("a client of that name in group %s is not affected; revoke it with --group %s",
                          groups.names[i], groups.names[i]);
    return CLI_OK;
}

int command_revoke(int argc, char **argv) {
    struct revoke_state state = {.source = {.group = NAME_DEFAULT_GROUP, .ignores_rights = true}};
    const struct cli_option options[] = {
        OPTION_DIRECTORY(state.directory),
        {"group", "G", "the name's group (default)", .text = &state.source.group},
        {"batch", "LIST", "revoke each name of this list or table, as for enroll", .text = &state.source.batch},
        OPTION_COLUMN(state.source.column),
        {"force", NULL, "also revoke a name that was not enrolled here and has never connected", .flag = &state.force},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "revoke NAME --dir DIR [--group G] [--force]",
        .description =
            "Revokes every credential issued to a name so far, with its renewals, and ends its sessions on the\n"
            "running relay. throngd enroll --replace readmits the name, with the new profile only.\n",
        .examples = "  throngd revoke alice --dir relay\n"
                    "  throngd revoke --batch lost.txt --group sensors --dir relay\n",
        .options = options,
        .max_positionals = 1,
    };
    state.source.argument = argv[cli_parse(&syntax, argc, argv)];
    int exit_code = client_list_read(&state.source, &state.names);
    if (exit_code != CLI_OK)
        return exit_code;
    exit_code = revoke_names(&state);
    free(state.revocations);
    client_list_free(&state.names);
    return exit_code;
}

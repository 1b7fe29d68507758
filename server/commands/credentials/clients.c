#include <errno.h>
#include <string.h>

#include "common/clock.h"
#include "server/admin/control.h"
#include "server/admin/json_line.h"
#include "server/commands/client_list.h"
#include "server/commands/commands.h"
#include "server/commands/credentials/import.h"
#include "server/commands/credentials/issuing.h"
#include "server/commands/credentials/last_seen.h"
#include "server/commands/rights.h"

#define ROW_FORMAT "%-28s %-12s %-20s %-20s %s\n"

struct listing {
    struct dbfile credential_db;
    struct last_seen_table last_seen;
    struct revocations *revocations;
    bool json;
    uint64_t now_s;
    uint64_t min_idle_ms; /* 0 without --idle */
    size_t count;
};

/* Returns whether a name has sent nothing for --idle. `seen` is NULL if it has never sent a record. */
static bool is_idle(const struct listing *listing, const struct last_seen_entry *seen) {
    if (seen == nullptr || listing->min_idle_ms == 0)
        return true;
    uint64_t latest_s = seen->seen_s + (seen->date_only ? SECONDS_PER_DAY : 0);
    return latest_s <= listing->now_s && (listing->now_s - latest_s) * 1000 >= listing->min_idle_ms;
}

static void print_json(struct listing *listing, const struct credential_db_entry *entry, bool revoked,
                       const char *last_seen_at) {
    char date[sizeof "2030-01-31"] = "";
    const char *last_seen = last_seen_at != nullptr ? memcpy(date, last_seen_at, sizeof date - 1) : nullptr;
    const struct credential *credential = &entry->credential;
    char expires[CREDENTIAL_TIME_BYTES], issued[CREDENTIAL_TIME_BYTES], renewed[CREDENTIAL_TIME_BYTES];
    json_t *object = json_pack(
        "{s:s, s:s, s:s, s:b, s:s?, s:s?, s:s, s:s?, s:b, s:s}", "name", credential->name, "group", credential->group,
        "expires", credential_format_time(credential->expires_s, expires), "revoked", revoked, "last_seen", last_seen,
        "last_seen_at", last_seen_at, "issued", credential_format_time(credential->issued_us / 1000000, issued),
        "renewed",
        credential->renewed_us != 0 ? credential_format_time(credential->renewed_us / 1000000, renewed) : NULL,
        "temporary", entry->is_temporary, "public_key", key_to_hex(credential->public_key, (char[KEY_HEX_BYTES]){0}));
    json_object_update_new(object,
                           rights_to_json(credential, (struct rights_hints){.credential_db = &listing->credential_db}));
    json_line_print(stdout, object);
}

static bool print_entry(void *opaque, struct credential_db_entry *entry, struct error *error) {
    struct listing *listing = opaque;
    const struct credential *credential = &entry->credential;
    char seen_text[CREDENTIAL_TIME_BYTES], expires[CREDENTIAL_TIME_BYTES];
    const struct last_seen_entry *seen =
        last_seen_find(&listing->last_seen, name_hash(credential->group, credential->name));
    if (!is_idle(listing, seen))
        return true;
    const char *last_seen = seen != nullptr ? credential_format_time(seen->seen_s, seen_text) : nullptr;
    bool revoked = issuing_is_revoked(listing->revocations, credential);
    if (listing->count++ == 0 && !listing->json)
        printf(ROW_FORMAT, "NAME", "GROUP", "EXPIRES", "LAST SEEN", "STATE");
    if (listing->json)
        print_json(listing, entry, revoked, last_seen);
    else
        printf(ROW_FORMAT, credential->name, credential->group, credential_format_time(credential->expires_s, expires),
               last_seen != NULL ? last_seen : "never",
               revoked                                   ? "revoked"
               : credential->expires_s <= listing->now_s ? "expired"
               : entry->is_temporary                     ? "temporary"
                                                         : "valid");
    return !ferror(stdout) || error_set(error, "cannot write to standard output: %s", strerror(errno));
}

/* Missing times would make active clients look idle, so they are an error with --idle, and otherwise a warning. */
static bool load_last_seen(struct listing *listing, const char *directory, const char *name, struct error *error) {
    struct settings settings;
    struct error cause;
    if (listing->min_idle_ms > 0 && config_read_settings(directory, nullptr, &settings, &cause) &&
        !settings.events_last_seen)
        return error_set(error, "--idle needs events.last_seen, which is off; turn it on and restart the relay");
    if (last_seen_load(&listing->last_seen, directory, name, &cause))
        return true;
    if (listing->min_idle_ms > 0)
        return error_set(error, "--idle needs every last-seen time: %s", cause.text);
    cli_print_message("warning: last-seen times are missing or too early: %s", cause.text);
    return true;
}

static int list_clients(const char *directory, const struct credential_db_query *query, uint64_t min_idle_ms,
                        bool json) {
    struct listing listing = {.json = json, .now_s = clock_wall_us() / 1000000, .min_idle_ms = min_idle_ms};
    struct error error;
    bool ok = credential_db_open(&listing.credential_db, directory, DBFILE_READ, &error) &&
              issuing_read_revocations(directory, &listing.revocations, &error) &&
              load_last_seen(&listing, directory, query->name, &error) &&
              credential_db_for_each(&listing.credential_db, query, print_entry, &listing, &error);
    last_seen_free(&listing.last_seen);
    dbfile_close(&listing.credential_db);
    revocations_release(listing.revocations);
    if (ok && listing.count == 0 && !json)
        cli_print_message("register.db has no such client");
    return ok ? CLI_OK : cli_report_error("%s", error.text);
}

static int remove_client(const char *directory, const char *group, const char *name) {
    struct dbfile db;
    struct credential_db_entry entry;
    struct error error;
    bool found;
    bool is_removed = credential_db_open(&db, directory, DBFILE_WRITE, &error) &&
                      credential_db_find_by_name(&db, group, name, &entry, &found, &error) &&
                      (found || error_set(&error, "%s in group %s is not in register.db", name, group)) &&
                      credential_db_remove(&db, name_hash(group, name), &error) && credential_db_commit(&db, &error);
    dbfile_close(&db);
    if (!is_removed)
        return cli_report_error("%s", error.text);
    cli_print_message("removed %s in group %s; it is no longer renewed, and unless it is revoked it is valid until %s",
                      name, group,
                      credential_format_time(entry.credential.expires_s, (char[CREDENTIAL_TIME_BYTES]){0}));
    return CLI_OK;
}

int command_clients(int argc, char **argv) {
    const char *directory = NULL, *name_text = NULL, *group_text = NULL, *name_to_remove = NULL;
    uint64_t expiring_ms = UINT64_MAX, min_idle_ms = 0;
    bool json = false, add = false, add_seen = false;
    const struct cli_option options[] = {
        OPTION_DIRECTORY(directory),
        {"name", "NAME", "only this name", .text = &name_text},
        {"group", "G", "only this group", .text = &group_text},
        OPTION_EXPIRING(expiring_ms),
        {"idle", "TIME", "only those that have sent nothing for this long, or ever", .number = &min_idle_ms,
         .unit = UNIT_MILLIS, .min = 1000, .max = UINT64_C(36500) * SECONDS_PER_DAY * 1000},
        {"json", NULL, "print one JSON object per line", .flag = &json},
        {"add", NULL, "import the profiles, or directories of them, that follow", .flag = &add},
        {"add-seen", NULL, "import every client that the relay has seen", .flag = &add_seen},
        {"forget", "NAME", "remove this name from register.db, which does not revoke it", .text = &name_to_remove},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "clients --dir DIR [OPTIONS]",
        .description =
            "Lists the credential database, register.db: every name that has been enrolled, connected or not.\n",
        .examples = "  throngd clients --dir relay --expiring 30d\n"
                    "  throngd clients --dir relay --idle 24h\n"
                    "  throngd clients --dir relay --add old-profiles/ alice.profile\n",
        .options = options,
        .max_positionals = INT_MAX,
    };
    char **paths = argv + cli_parse(&syntax, argc, argv);
    if (add != (*paths != NULL))
        return cli_report_usage_error("%s", add ? "--add needs a profile or a directory"
                                                : "put --name or --add before an argument");
    bool has_filters = name_text != NULL || expiring_ms != UINT64_MAX || min_idle_ms > 0 || json ||
                       (group_text != NULL && name_to_remove == NULL);
    if (add + add_seen + (name_to_remove != NULL) + has_filters > 1)
        return cli_report_usage_error(
            "--add, --add-seen and --forget cannot be combined with each other or with listing options");
    char name[NAME_BYTES], group[NAME_BYTES] = NAME_DEFAULT_GROUP;
    if ((name_text != NULL && !parse_name_option("name", name_text, name)) ||
        (name_to_remove != NULL && !parse_name_option("forget", name_to_remove, name)) ||
        (group_text != NULL && !parse_name_option("group", group_text, group)))
        return CLI_USAGE;
    if (!path_exists(directory_join_path(directory, DIRECTORY_AUTHORITIES).text))
        return cli_report_error("%s is not a relay's directory; check --dir", directory);
    if (add)
        return import_profiles(directory, paths);
    if (name_to_remove != NULL)
        return remove_client(directory, group, name);
    if (add_seen) {
        control_wait_for_last_seen(directory);
        return import_seen_clients(directory);
    }
    struct credential_db_query query = {.name = name_text != NULL ? name : NULL,
                                        .group = group_text != NULL ? group : NULL,
                                        .expires_by_s = issuing_get_expiry_s(clock_wall_us(), expiring_ms)};
    return list_clients(directory, &query, min_idle_ms, json);
}

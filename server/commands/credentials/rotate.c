/* throngd rotate and throngd retire. Each step leaves a directory that the relay can load, so an interruption is
 * safe. */
#include <errno.h>
#include <sodium.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/admin/control.h"
#include "server/base/directory.h"
#include "server/commands/commands.h"
#include "server/commands/credentials/issuing.h"
#include "server/commands/credentials/old_key_clients.h"
#include "server/commands/signals.h"
#include "server/config/trust.h"
#include "server/identity/ticket_file.h"

struct key_kind {
    const char *word, *file, *old_links_field;
    enum key_type type;
    unsigned max_keys;
};

static const struct key_kind authority_kind = {"authority", DIRECTORY_AUTHORITY_KEY, "links_on_old_authority",
                                               KEY_AUTHORITY, CREDENTIAL_MAX_AUTHORITIES};
static const struct key_kind relay_key_kind = {"relay-key", DIRECTORY_RELAY_KEY, "links_on_old_relay_key", KEY_RELAY,
                                               CONFIG_MAX_RELAY_KEYS};

static const struct key_kind *find_key_kind(const char *word) {
    return strcmp(word, authority_kind.word) == 0   ? &authority_kind
           : strcmp(word, relay_key_kind.word) == 0 ? &relay_key_kind
                                                    : NULL;
}

static bool set_key_limit_error(const struct key_kind *kind, struct error *error) {
    return error_set(error, "%u keys are in use, which is the maximum; first run throngd retire %s", kind->max_keys,
                     kind->word);
}

/* Hard-links the current key file to the first free numbered slot. */
static bool link_old_key(const char *directory, const struct key_kind *kind, struct error *error) {
    struct path current = directory_join_path(directory, kind->file);
    for (unsigned slot = 1; slot < kind->max_keys; slot++) {
        if (link(current.text, directory_get_key_path(directory, kind->file, slot).text) == 0)
            return true;
        if (errno != EEXIST)
            return error_set(error, "cannot keep a copy of %s: %s", current.text, strerror(errno));
    }
    return set_key_limit_error(kind, error);
}

static bool replace_key(const char *directory, const struct key_kind *kind, const struct keypair *keypair,
                        struct error *error) {
    char text[KEYFILE_TEXT_MAX];
    bool written = textfile_write(directory_join_path(directory, kind->file).text, text,
                                  keyfile_format(kind->type, keypair, text), 0600, TEXTFILE_REPLACE, error);
    sodium_memzero(text, sizeof text);
    return written;
}

/* Replaces the file "authorities": as root with `is_protected`, and otherwise as the owner of `directory`. */
static bool write_authorities(const char *directory, const struct authorities *trusted, bool is_protected,
                              struct error *error) {
    return (is_protected ? directory_restore_privileges(error) : directory_drop_privileges(directory, error)) &&
           trust_write_authorities(directory, trusted, error) && directory_drop_privileges(directory, error);
}

static bool rotate_authority(const char *directory, const struct keypair *keypair, bool is_external,
                             struct error *error) {
    struct path key_path = directory_join_path(directory, authority_kind.file);
    struct authorities trusted;
    bool has_key_file = path_exists(key_path.text), is_protected = issuing_has_protected_key(directory);
    if (!issuing_read_trusted(directory, &trusted, error))
        return false;
    if (!has_key_file && !is_external)
        return error_set(error, "the authority is kept outside %s; name a file for the new one with -o", directory);
    if (trusted.count == authority_kind.max_keys)
        return set_key_limit_error(&authority_kind, error);
    memmove(trusted.keys[1], trusted.keys[0], trusted.count++ * KEY_BYTES);
    memcpy(trusted.keys[0], keypair->public, KEY_BYTES);
    /* A root-owned key, as in the packaged install, must stay unreadable by the relay. */
    struct stat status;
    bool is_root_owned = has_key_file && lstat(key_path.text, &status) == 0 && status.st_uid == 0;
    if ((is_root_owned && !directory_restore_privileges(error)) ||
        (has_key_file && !link_old_key(directory, &authority_kind, error)) ||
        !write_authorities(directory, &trusted, is_protected, error) ||
        (is_root_owned && !directory_restore_privileges(error)))
        return false;
    if (!is_external)
        return replace_key(directory, &authority_kind, keypair, error);
    return (!has_key_file || unlink(key_path.text) == 0 ||
            error_set(error, "cannot remove %s: %s", key_path.text, strerror(errno))) &&
           textfile_sync_parent(key_path.text, error);
}

static bool rotate_key(const char *directory, const struct key_kind *kind, const char *output,
                       const struct keypair *keypair, struct error *error) {
    if (output != NULL && !keyfile_create(output, kind->type, keypair, error))
        return false;
    if (!directory_acquire_write_lock(directory, error))
        return false;
    signals_defer();
    if (kind == &authority_kind)
        return rotate_authority(directory, keypair, output != NULL, error);
    return link_old_key(directory, kind, error) && replace_key(directory, kind, keypair, error) &&
           trust_write_relay_public_key(directory, keypair->public, error);
}

/* Ends signal deferral and makes a running relay reload. Returns an exit code. */
static int reload_running_relay(const char *directory) {
    struct error error;
    signals_resume();
    if (directory_is_served(directory) && !control_send_request(directory, "reload", NULL, NULL, &error))
        return cli_report_error("the change is saved, but the relay has not applied it: %s; then run throngd reload",
                                error.text);
    return CLI_OK;
}

static int rotate_ticket_key(const char *directory) {
    struct settings settings;
    struct error error;
    if (!config_read_settings(directory, NULL, &settings, &error))
        cli_print_message("%s", error.text);
    else if (!settings.tickets)
        return cli_report_error(
            "keys.tickets is off, so there is no ticket key; with several nodes, run this on one that has it on");
    if (!directory_acquire_write_lock(directory_get_state_directory(directory), &error) ||
        !ticket_file_rotate(directory, &error))
        return cli_report_error("%s", error.text);
    cli_print_message(
        "created a new ticket-key and erased the older ones; each client with a ticket needs one full handshake");
    return reload_running_relay(directory);
}

int command_rotate(int argc, char **argv) {
    const char *directory = NULL, *output = NULL;
    const struct cli_option options[] = {
        OPTION_DIRECTORY(directory),
        {"output", "FILE", "write a new authority's secret key here, not in DIR", .text = &output, .short_name = 'o'},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "rotate authority|relay-key|ticket-key --dir DIR [-o FILE]",
        .description =
            "Generates a new key, which profiles use from now on. The old one still works, so no client is dropped.\n"
            "Run throngd renew --all to distribute it, and throngd retire when every client has received it.\n"
            "A new ticket-key needs no more steps. It invalidates every ticket at once, on all nodes.\n",
        .examples = "  throngd rotate relay-key --dir relay\n"
                    "  throngd rotate authority --dir relay -o /media/usb/authority.key\n",
        .options = options,
        .min_positionals = 1,
        .max_positionals = 1,
    };
    const char *word = argv[cli_parse(&syntax, argc, argv)];
    const struct key_kind *kind = find_key_kind(word);
    if (kind == NULL && strcmp(word, "ticket-key") != 0)
        return cli_report_usage_error("specify what to rotate: authority, relay-key or ticket-key");
    if (kind != &authority_kind && output != NULL)
        return cli_report_usage_error("-o is only for an authority: the relay needs its own key in DIR");
    if (kind == NULL)
        return rotate_ticket_key(directory);
    struct keypair keypair;
    struct error error;
    keypair_generate(kind->type, &keypair);
    bool rotated = rotate_key(directory, kind, output, &keypair, &error);
    sodium_memzero(&keypair, sizeof keypair);
    if (!rotated)
        return cli_report_error("%s", error.text);
    cli_print_message("created a new %s; run throngd renew --all, and once every client has it, throngd retire %s",
                      kind->word, kind->word);
    return reload_running_relay(directory);
}

enum { RECOUNT_POLL_MS = 50, RECOUNT_MAX_POLLS = 600 };

struct old_key_usage {
    const char *key;
    json_int_t link_count;
    bool is_recounting;
};

static void parse_old_key_usage(void *opaque, json_t *status) {
    struct old_key_usage *usage = opaque;
    usage->link_count = json_integer_value(json_object_get(status, usage->key));
    usage->is_recounting = json_is_true(json_object_get(status, "recounting"));
}

static bool check_old_keys_unused(const char *directory, const struct key_kind *kind, struct error *error) {
    struct old_key_usage usage = {.key = kind->old_links_field};
    for (unsigned poll_count = 0; directory_is_served(directory); poll_count++) {
        if (!control_send_request(directory, "status", parse_old_key_usage, &usage, error))
            return false;
        if (!usage.is_recounting)
            break;
        if (poll_count == RECOUNT_MAX_POLLS)
            return error_set(error, "the relay is reloading too often to count its clients; try again later");
        uv_sleep(RECOUNT_POLL_MS);
    }
    return usage.link_count == 0 ||
           error_set(error, "connected clients that still use an old %s: %lld; run throngd renew --all, or add --force",
                     kind->word, usage.link_count);
}

static bool has_old_keys(const char *directory, const struct key_kind *kind) {
    struct authorities trusted;
    if (kind == &authority_kind)
        return trust_read_authorities(directory, &trusted, &(struct error){0}) && trusted.count > 1;
    for (unsigned slot = 1; slot < kind->max_keys; slot++)
        if (path_exists(directory_get_key_path(directory, kind->file, slot).text))
            return true;
    return false;
}

/* Adds the clients that still depend on an old key to `clients`. With `should_print`, prints each one. */
static bool find_old_key_clients(const char *directory, const struct key_kind *kind, bool should_print,
                                 struct name_summary *clients, struct error *error) {
    control_wait_for_last_seen(directory);
    return !has_old_keys(directory, kind) || old_key_clients_find(directory, kind->type, should_print, clients, error);
}

static bool retire_old_keys(const char *directory, const struct key_kind *kind, struct error *error) {
    signals_defer();
    if (kind == &authority_kind) {
        struct authorities trusted;
        bool is_protected = issuing_has_protected_key(directory);
        if (!issuing_read_trusted(directory, &trusted, error))
            return false;
        trusted.count = 1;
        if (!write_authorities(directory, &trusted, is_protected, error))
            return false;
    } else if (!path_exists(directory_join_path(directory, kind->file).text)) {
        return error_set(error, "%s/%s is missing; check --dir", directory, kind->file);
    }
    for (unsigned slot = 1; slot < kind->max_keys; slot++) {
        struct path path = directory_get_key_path(directory, kind->file, slot);
        if (unlink(path.text) != 0 && errno != ENOENT)
            return error_set(error, "cannot remove %s: %s", path.text, strerror(errno));
    }
    return textfile_sync_parent(directory_join_path(directory, kind->file).text, error);
}

int command_retire(int argc, char **argv) {
    const char *directory = NULL;
    bool force = false, dry_run = false;
    const struct cli_option options[] = {
        OPTION_DIRECTORY(directory),
        {"force", NULL, "proceed although clients still use an old key", .flag = &force},
        {"dry-run", NULL, "only list the clients that this would lock out", .flag = &dry_run},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "retire authority|relay-key --dir DIR [--force]",
        .description =
            "Deletes every key of that kind but the current one. It fails while a client that is registered or\n"
            "has connected, and is neither revoked nor expired, has not been seen with the current key.\n",
        .examples = "  throngd retire authority --dir relay\n",
        .options = options,
        .min_positionals = 1,
        .max_positionals = 1,
    };
    const struct key_kind *kind = find_key_kind(argv[cli_parse(&syntax, argc, argv)]);
    if (kind == NULL)
        return cli_report_usage_error("specify what to retire: authority or relay-key");
    struct error error;
    struct name_summary old_key_clients = {};
    if (!find_old_key_clients(directory, kind, dry_run, &old_key_clients, &error) && (dry_run || !force))
        return cli_report_error("cannot determine which clients this would lock out: %s", error.text);
    if (dry_run) {
        cli_print_message("registered clients that would be locked out: %zu", old_key_clients.count);
        return CLI_OK;
    }
    if (!directory_acquire_write_lock(directory, &error) || !(force || check_old_keys_unused(directory, kind, &error)))
        return cli_report_error("%s", error.text);
    if (old_key_clients.count > 0 && !force)
        return cli_report_error(
            "nothing was retired: it would lock out clients that have not been seen with the current %s: "
            "%s; run throngd renew --all and wait until --dry-run lists none, or add --force",
            kind->word, name_summary_format(&old_key_clients));
    if (old_key_clients.count > 0)
        cli_print_message(
            "warning: this locks out clients that have not been seen with the current %s: %s; each needs a new profile",
            kind->word, name_summary_format(&old_key_clients));
    if (!retire_old_keys(directory, kind, &error))
        return cli_report_error("%s", error.text);
    cli_print_message("only the current %s is left", kind->word);
    return reload_running_relay(directory);
}

#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/bytes.h"
#include "server/base/directory.h"
#include "server/commands/commands.h"
#include "server/commands/signals.h"
#include "server/config/revocations.h"
#include "server/config/settings.h"
#include "server/config/trust.h"
#include "server/store/store.h"

static const char *const relay_files[] = {DIRECTORY_SETTINGS,      DIRECTORY_RELAY_KEY,     DIRECTORY_RELAY_PUBLIC,
                                          DIRECTORY_AUTHORITY_KEY, DIRECTORY_BACKPLANE_KEY, DIRECTORY_AUTHORITIES,
                                          DIRECTORY_REVOKED,       STORE_KEY_NAME,          STORE_FILE_NAME};

static bool check_empty(const char *directory, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(relay_files); i++)
        if (path_exists(directory_join_path(directory, relay_files[i]).text))
            return error_set(error, "%s/%s already exists, and init never overwrites; name another directory",
                             directory, relay_files[i]);
    return true;
}

static bool create_key_file(const char *path, enum key_type type, uint8_t public_key[KEY_BYTES], struct error *error) {
    struct keypair keypair;
    keypair_generate(type, &keypair);
    bool is_created = keyfile_create(path, type, &keypair, error);
    memcpy(public_key, keypair.public, KEY_BYTES);
    sodium_memzero(&keypair, sizeof keypair);
    return is_created;
}

static bool write_settings(const char *directory, const struct setting_value *values, size_t count,
                           struct error *error) {
    char text[16384];
    FILE *out = fmemopen(text, sizeof text, "w");
    if (out == NULL)
        return error_set(error, "out of memory");
    settings_write_template(out, values, count);
    fclose(out);
    return textfile_write(directory_join_path(directory, DIRECTORY_SETTINGS).text, text, strlen(text), 0644,
                          TEXTFILE_CREATE, error);
}

static bool write_keys(const char *directory, const char *authority_path, struct error *error) {
    struct authorities authorities = {.count = 1};
    uint8_t public_key[KEY_BYTES];
    return create_key_file(directory_join_path(directory, STORE_KEY_NAME).text, KEY_STORE, public_key, error) &&
           create_key_file(directory_join_path(directory, DIRECTORY_BACKPLANE_KEY).text, KEY_BACKPLANE, public_key,
                           error) &&
           create_key_file(directory_join_path(directory, DIRECTORY_RELAY_KEY).text, KEY_RELAY, public_key, error) &&
           trust_write_relay_public_key(directory, public_key, error) &&
           create_key_file(authority_path, KEY_AUTHORITY, authorities.keys[0], error) &&
           trust_write_authorities(directory, &authorities, error);
}

int command_init(int argc, char **argv) {
    struct setting_value values[] = {{"relay.listen", NULL}, {"relay.public", NULL}, {"admin.listen", NULL}};
    const char *authority = NULL;
    const struct cli_option options[] = {
        {"listen", "HOST:PORT", "where clients connect (127.0.0.1:7400)", .text = &values[0].value},
        {"public", "HOST:PORT", "the address that clients connect to, if that differs", .text = &values[1].value},
        {"admin", "HOST:PORT", "where /healthz and /metrics are served (127.0.0.1:7401)", .text = &values[2].value},
        {"authority", "FILE", "write the authority's secret key here, not in DIR", .text = &authority},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "init DIR [OPTIONS]",
        .description = "Creates a relay's directory: throngd.conf and new keys. It never overwrites.\n",
        .examples = "  throngd init relay\n"
                    "  throngd init relay --listen '[::]:7400' --public relay.example.org:7400\n",
        .options = options,
        .min_positionals = 1,
        .max_positionals = 1,
    };
    const char *directory = argv[cli_parse(&syntax, argc, argv)];
    struct settings settings;
    struct error error;
    settings_set_defaults(&settings);
    if (directory[0] == '\0')
        return cli_report_usage_error("the directory's name is empty");
    for (size_t i = 0; i < COUNT_OF(values); i++)
        if (values[i].value != NULL && !settings_set_value(&settings, values[i].name, values[i].value, &error))
            return cli_report_usage_error("%s", error.text);

    if (!directory_create(directory, &error) || !directory_acquire_write_lock(directory, &error) ||
        !check_empty(directory, &error))
        return cli_report_error("%s", error.text);
    signals_defer();
    struct path default_authority_path = directory_join_path(directory, DIRECTORY_AUTHORITY_KEY);
    if (!write_settings(directory, values, COUNT_OF(values), &error) || !revocations_create_file(directory, &error) ||
        !write_keys(directory, authority != NULL ? authority : default_authority_path.text, &error)) {
        for (size_t i = 0; i < COUNT_OF(relay_files); i++)
            unlink(directory_join_path(directory, relay_files[i]).text);
        return cli_report_error("%s", error.text);
    }
    cli_print_message("created %s; next, write a client's profile with throngd enroll, and run throngd serve",
                      directory);
    return CLI_OK;
}

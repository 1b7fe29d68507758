#include "server/commands/store_access.h"

#include <unistd.h>

#include "server/admin/control.h"
#include "server/store/engine/postgres/postgres.h"
#include "server/store/engine/wal/wal.h"
#include "server/store/options.h"

static void parse_store_address(void *context, json_t *object) {
    struct settings *settings = context;
    const char *url, *password_file;
    if (json_unpack(object, "{s:s, s:s}", "url", &url, "password_file", &password_file) != 0)
        return;
    snprintf(settings->store_url, sizeof settings->store_url, "%s", url);
    snprintf(settings->store_password_file, sizeof settings->store_password_file, "%s", password_file);
}

/* The relay may have been given the address with --set. If it does not respond, the file's values are used. */
bool command_read_store_settings(const char *directory, struct settings *settings, struct error *error) {
    if (!config_read_settings(directory, NULL, settings, error))
        return false;
    if (directory_is_served(directory))
        control_send_request(directory, "store-address", parse_store_address, settings, error);
    return true;
}

enum store_status command_open_postgres(const struct store_options *options, struct engine **engine,
                                        struct error *error) {
    bool is_root = geteuid() == 0;
    if (!directory_drop_privileges(directory_get_state_directory(options->directory), error))
        return STORE_UNAVAILABLE;
    enum store_status status = postgres_open_to_read(options, engine, error);
    if (!is_root || directory_restore_privileges(error))
        return status;
    if (status == STORE_OK)
        (*engine)->ops->close(*engine);
    *engine = nullptr;
    return STORE_UNAVAILABLE;
}

struct engine *command_open_store(const char *directory, struct error *error) {
    struct settings settings;
    struct engine *engine = NULL;
    if (!command_read_store_settings(directory, &settings, error))
        return NULL;
    struct store_options options = store_options_from_settings(&settings, directory);
    if (options.url != NULL)
        command_open_postgres(&options, &engine, error);
    else if (path_exists(directory_get_state_path(directory, STORE_FILE_NAME).text))
        wal_open_to_read(directory, false, &engine, error);
    else
        error_format(error,
                     "%s has no " STORE_FILE_NAME "; check --dir, and that this node hosts the store and has run",
                     directory);
    return engine;
}

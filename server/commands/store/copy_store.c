#include <inttypes.h>
#include <unistd.h>

#include "server/base/directory.h"
#include "server/commands/commands.h"
#include "server/config/snapshot.h"
#include "server/store/engine/postgres/postgres.h"
#include "server/store/engine/wal/wal.h"
#include "server/store/options.h"
#include "server/store/state_files.h"

static bool copy_to_postgres(const struct store_options *options, uint64_t *row_count, struct error *error) {
    const char *directory = options->directory;
    if (!path_exists(directory_get_state_path(directory, STORE_FILE_NAME).text))
        return error_set(error, "%s has no " STORE_FILE_NAME "; check --dir", directory_get_state_directory(directory));
    if (directory_is_served(directory))
        return error_set(error, "a relay is running in %s, so its store could change; stop it first", directory);
    int lock_fd = directory_acquire_serve_lock(directory, true, error);
    struct engine *source;
    bool ok = lock_fd >= 0 && wal_open_to_read(directory, false, &source, error) == STORE_OK;
    if (ok) {
        ok = postgres_import(options, source, row_count, error);
        source->ops->close(source);
    }
    ok = ok && state_files_record_postgres_copy(directory, error);
    if (lock_fd >= 0)
        close(lock_fd);
    return ok;
}

int command_copy_store(int argc, char **argv) {
    const char *directory = NULL;
    struct cli_list overrides = {0};
    const struct cli_option options[] = {
        OPTION_DIRECTORY(directory),
        {"set", "SECTION.KEY=VALUE", "as for serve", .list = &overrides},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "copy-store --dir DIR [--set store.url=URL]",
        .description =
            "Copies DIR/store.mdb into the empty PostgreSQL database that store.url names, and reads it all back\n"
            "before it commits. Stop the relay first. store.mdb is not changed.\n",
        .examples = "  throngd copy-store --dir relay --set store.url=postgresql://throng@db/throng\n",
        .options = options,
    };
    cli_parse(&syntax, argc, argv);
    struct settings settings;
    struct error error;
    if (!directory_drop_privileges(directory_get_state_directory(directory), &error) ||
        !config_read_settings(directory, &overrides, &settings, &error))
        return cli_report_error("%s", error.text);
    if (!settings_use_postgres(&settings))
        return cli_report_usage_error("name the database in store.url, in throngd.conf or with --set");
    struct store_options store = store_options_from_settings(&settings, directory);
    uint64_t row_count = 0;
    store.sync = true;
    if (!copy_to_postgres(&store, &row_count, &error))
        return cli_report_error("the store was not copied: %s", error.text);
    cli_print_message("copied %" PRIu64
                      " rows, and read them all back; start each node with store.url; " STORE_FILE_NAME
                      " is no longer used",
                      row_count);
    return CLI_OK;
}

#include <inttypes.h>

#include "server/commands/commands.h"
#include "server/commands/store/backup_all.h"
#include "server/commands/store_access.h"
#include "server/config/snapshot.h"

int command_backup(int argc, char **argv) {
    const char *directory = NULL, *output = NULL;
    bool includes_all = false;
    struct cli_list overrides = {};
    const struct cli_option options[] = {
        OPTION_DIRECTORY(directory),
        {"output", "FILE", "the copy to write, which must not exist", .text = &output, .short_name = 'o',
         .required = true},
        {"all", nullptr, "back up the whole relay, not only store.mdb", .flag = &includes_all},
        {"set", "SECTION.KEY=VALUE", "as for serve", .list = &overrides},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "backup [--all] --dir DIR -o FILE",
        .description =
            "With --all, writes a tar file for throngd restore: the settings, the state, the store, and every key\n"
            "but the authority's and the ticket keys. Keep it secret. Without --all, copies only store.mdb.\n"
            "The relay may be running. Every value, message and subscription in the copy is verified.\n",
        .examples = "  throngd backup --all --dir relay -o monday.tar\n"
                    "  throngd backup --dir relay -o monday.mdb\n",
        .options = options,
    };
    cli_parse(&syntax, argc, argv);
    struct store_row_counts counts;
    struct error error;
    struct settings settings; /* the store is backed up even if these cannot be read */
    bool has_settings = overrides.count > 0 ? config_read_settings(directory, &overrides, &settings, &error)
                                            : command_read_store_settings(directory, &settings, &error);
    if (!includes_all && has_settings && settings_use_postgres(&settings))
        return cli_report_error("the store is in PostgreSQL; add --all, or back it up with pg_dump");
    if (includes_all ? !has_settings || !backup_write_archive(directory, &settings, output, &counts, &error)
                     : !store_backup(directory, output, &counts, &error))
        return cli_report_error("%s", error.text);
    if (counts.corrupt > 0)
        return cli_report_error(
            "wrote %s, but %" PRIu64 " of its %" PRIu64 " entries are corrupt; keep your older backups", output,
            counts.corrupt, counts.values + counts.messages + counts.retained + counts.subscriptions);
    cli_print_message("wrote %s; values checked: %" PRIu64 ", kept messages: %" PRIu64 ", retained values: %" PRIu64
                      ", kept subscriptions: %" PRIu64,
                      output, counts.values, counts.messages, counts.retained, counts.subscriptions);
    return CLI_OK;
}

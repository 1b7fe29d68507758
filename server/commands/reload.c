#include "server/admin/control.h"
#include "server/commands/commands.h"

int command_reload(int argc, char **argv) {
    const char *directory = NULL;
    const struct cli_option options[] = {OPTION_DIRECTORY(directory), {0}};
    const struct cli_syntax syntax = {
        .usage = "reload --dir DIR",
        .description =
            "Makes the running relay reload its directory, as SIGHUP does, and reports whether that succeeded.\n"
            "On any error the previous configuration stays in effect.\n",
        .examples = "  throngd reload --dir relay\n",
        .options = options,
    };
    cli_parse(&syntax, argc, argv);
    struct error error;
    if (!control_send_request(directory, "reload", NULL, NULL, &error))
        return cli_report_error("nothing has changed: %s", error.text);
    cli_print_message("reloaded");
    return CLI_OK;
}

#include <stdio.h>

#include "client/cli/commands.h"
#include "client/throng.h"
#include "common/cli.h"

int command_keygen(int argc, char **argv) {
    const char *path = NULL;
    const struct cli_option options[] = {
        {"output", "FILE", "where to write the secret key; it must not exist", .text = &path, .short_name = 'o',
         .required = true},
        {0},
    };
    const struct cli_syntax syntax = {
        .usage = "keygen -o FILE",
        .description = "Writes a new secret key and prints its public key, for throngd enroll --pubkey.\n",
        .examples = "  throng keygen -o alice.key\n"
                    "  throng -p alice.profile --key alice.key listen\n",
        .options = options,
    };
    cli_parse(&syntax, argc, argv);
    char public_key[THRONG_PUBLIC_KEY_TEXT];
    struct throng_error error;
    if (throng_keygen(path, public_key, &error) != THRONG_OK)
        return cli_report_error("%s", error.text);
    puts(public_key);
    return CLI_OK;
}

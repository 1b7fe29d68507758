/* Gives commands read access to the store, whether it is a file or in PostgreSQL. */
#ifndef THRONG_SERVER_COMMANDS_STORE_ACCESS_H
#define THRONG_SERVER_COMMANDS_STORE_ACCESS_H

#include "server/config/settings.h"
#include "server/store/engine/engine.h"

/* Reads the settings in `directory`. If a relay is running there, uses its store.url and store.password_file. */
bool command_read_store_settings(const char *directory, struct settings *settings, struct error *error);

/* Opens the store read-only, whether or not the relay is running. Returns NULL with `error` set on failure. */
struct engine *command_open_store(const char *directory, struct error *error);

/* Calls postgres_open_to_read as the owner of the state directory, who can edit the settings, so that root sends the
 * database no password or key file that the owner cannot read. */
enum store_status command_open_postgres(const struct store_options *options, struct engine **engine,
                                        struct error *error);

#endif

/* Finds the clients that would be locked out if the old keys of one type were retired. */
#ifndef THRONG_SERVER_COMMANDS_CREDENTIALS_OLD_KEY_CLIENTS_H
#define THRONG_SERVER_COMMANDS_CREDENTIALS_OLD_KEY_CLIENTS_H

#include "server/commands/credentials/issuing.h"

/* Adds to `clients` the registered or seen clients, neither revoked nor expired, that were not enrolled or last seen
 * with the current key of `type`, KEY_AUTHORITY or KEY_RELAY. With `should_print`, also prints each one's group and
 * name. */
bool old_key_clients_find(const char *directory, enum key_type type, bool should_print, struct name_summary *clients,
                          struct error *error);

#endif

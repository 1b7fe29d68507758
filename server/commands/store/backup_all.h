/* throngd backup --all: collects a relay's settings, keys and state into one archive. */
#ifndef THRONG_SERVER_COMMANDS_STORE_BACKUP_ALL_H
#define THRONG_SERVER_COMMANDS_STORE_BACKUP_ALL_H

#include "server/config/settings.h"
#include "server/store/store.h"

/* Writes the archive of the relay in `directory`, which has `settings`, to the new file `path`, and counts the store's
 * rows in `*counts`. The relay may be running. Returns false, and leaves no file, on an error or if state has been
 * lost. */
bool backup_write_archive(const char *directory, const struct settings *settings, const char *path,
                          struct store_row_counts *counts, struct error *error);

#endif

/* Derives the store's options from the relay's settings. */
#ifndef THRONG_SERVER_STORE_OPTIONS_H
#define THRONG_SERVER_STORE_OPTIONS_H

#include "server/config/settings.h"
#include "server/store/store.h"

/* Returns options that log errors. They borrow `directory` and the strings in `settings`. */
struct store_options store_options_from_settings(const struct settings *settings, const char *directory);

/* Applies the reloadable `settings` to `store`: the quota and the mail limits. */
void store_reload_settings(struct store *store, const struct settings *settings);

#endif

/* Resolves name hashes, for messages that arrive without the sender's name. Lookups run concurrently. */
#ifndef THRONG_CLIENT_LIB_MESSAGES_NAMES_H
#define THRONG_CLIENT_LIB_MESSAGES_NAMES_H

#include "client/lib/connection/module.h"

struct name_entry;

/* Returns a reference to the entry for `hash`, and queries the relay unless the name is cached. The entry is valid
 * until names_release, or until the client's modules are freed. Returns NULL if allocation fails. */
struct name_entry *names_acquire(struct throng *client, uint64_t hash);

/* Releases a reference from names_acquire. */
void names_release(struct throng *client, struct name_entry *entry);

/* Returns the name, NULL if the lookup is pending, or "" if the relay did not know the hash. */
const char *names_get_text(const struct name_entry *entry);

#endif

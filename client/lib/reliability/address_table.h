/* An intrusive hash table whose key is a local port and a peer address. It grows automatically. */
#ifndef THRONG_CLIENT_LIB_RELIABILITY_ADDRESS_TABLE_H
#define THRONG_CLIENT_LIB_RELIABILITY_ADDRESS_TABLE_H

#include "common/hash_table.h"
#include "proto/endpoint/endpoint.h"

/* The key and chain link, to embed in each stored object. An entry keyed by name alone has 0 for both ports. */
struct address_entry {
    struct hash_node node;
    uint64_t name;
    uint32_t peer_port, port;
};

/* Zero-initialize before use. */
struct address_table {
    struct hash_table table;
};

/* Returns the peer address in the key of `entry`. */
static inline struct address address_entry_get_peer(const struct address_entry *entry) {
    return (struct address){entry->name, entry->peer_port};
}

/* Returns the entry for `port` and `peer`, or NULL. */
struct address_entry *address_table_find(const struct address_table *table, uint32_t port, struct address peer);

/* Inserts `entry` with the key (`port`, `peer`), which must not be in `table` yet. */
void address_table_add(struct address_table *table, struct address_entry *entry, uint32_t port, struct address peer);

/* Removes `entry`, which must be in `table`, without freeing it. */
void address_table_remove(struct address_table *table, struct address_entry *entry);

/* Calls `visit` with each entry and `user`. `visit` must neither add nor remove an entry. */
void address_table_for_each(const struct address_table *table, void (*visit)(struct address_entry *entry, void *user),
                            void *user);

/* Passes each entry to `free_entry`, unless that is NULL, and resets `table` to empty. */
void address_table_clear(struct address_table *table, void (*free_entry)(struct address_entry *entry));

#endif

#include "client/lib/reliability/address_table.h"

/* Returns the low half of an entry's key in the hash table; the peer's name is the high half. */
static uint64_t pack_ports(uint32_t port, struct address peer) {
    return (uint64_t)port << 32 | peer.port;
}

struct address_entry *address_table_find(const struct address_table *table, uint32_t port, struct address peer) {
    HASH_TABLE_FOR_EACH (node, &table->table, peer.name, pack_ports(port, peer)) {
        struct address_entry *entry = CONTAINER_OF(node, struct address_entry, node);
        if (entry->port == port && entry->name == peer.name && entry->peer_port == peer.port)
            return entry;
    }
    return NULL;
}

void address_table_add(struct address_table *table, struct address_entry *entry, uint32_t port, struct address peer) {
    *entry = (struct address_entry){.name = peer.name, .peer_port = peer.port, .port = port};
    hash_table_insert(&table->table, &entry->node, peer.name, pack_ports(port, peer));
}

void address_table_remove(struct address_table *table, struct address_entry *entry) {
    hash_table_remove(&table->table, &entry->node);
}

/* The caller's callback for each entry. Exactly one of the two functions is set. */
struct entry_visitor {
    void (*visit)(struct address_entry *entry, void *user);
    void (*release)(struct address_entry *entry);
    void *user;
};

static void visit_node(struct hash_node *node, void *context) {
    const struct entry_visitor *visitor = context;
    struct address_entry *entry = CONTAINER_OF(node, struct address_entry, node);
    if (visitor->visit != NULL)
        visitor->visit(entry, visitor->user);
    else
        visitor->release(entry);
}

void address_table_for_each(const struct address_table *table, void (*visit)(struct address_entry *entry, void *user),
                            void *user) {
    hash_table_visit(&table->table, visit_node, &(struct entry_visitor){.visit = visit, .user = user});
}

void address_table_clear(struct address_table *table, void (*free_entry)(struct address_entry *entry)) {
    if (free_entry != NULL)
        hash_table_visit(&table->table, visit_node, &(struct entry_visitor){.release = free_entry});
    hash_table_clear(&table->table);
}

#include "client/lib/reliability/dedup_cache.h"

#include <stdlib.h>

/* The id window of one sender. Most senders' messages arrive and are acknowledged in order, so their ids form two runs
 * that end at `highest_id`: acknowledged ids, then dispatched ones. Any other pattern needs `table`, which has two bits
 * per id. */
struct sender {
    struct address_entry table_entry;
    struct list lru_node; /* in name_usage.senders */
    uint32_t highest_id;
    uint32_t acked_count : 11, dispatched_count : 11;
    uint32_t first_transmission_count : 10; /* ids down from highest_id that did not first arrive as retransmissions */
    uint8_t *table;
};

/* The senders of one name, and their total weight. */
struct name_usage {
    struct address_entry table_entry;
    struct list senders; /* least recently used first */
    struct list rank_node;
    size_t weight;
};

enum {
    TABLE_BYTES = DEDUP_WINDOW_IDS / 4,
    MAX_FIRST_TRANSMISSIONS = DEDUP_WINDOW_IDS - 1,
    RUN_MASK = 2 * DEDUP_WINDOW_IDS - 1
};

/* ---- Per-sender id window ---- */

static enum delivery_state get_state(const struct sender *sender, uint32_t id) {
    uint32_t age = sender->highest_id - id;
    if (age >= DEDUP_WINDOW_IDS)
        return DELIVERY_UNSEEN;
    if (sender->table != NULL)
        return (enum delivery_state)(sender->table[id % DEDUP_WINDOW_IDS / 4] >> id % 4 * 2 & 3);
    return age < sender->dispatched_count                         ? DELIVERY_DISPATCHED
           : age - sender->dispatched_count < sender->acked_count ? DELIVERY_ACKED
                                                                  : DELIVERY_UNSEEN;
}

static void write_state(uint8_t *table, uint32_t id, enum delivery_state state) {
    uint8_t *byte = &table[id % DEDUP_WINDOW_IDS / 4];
    *byte = (uint8_t)((*byte & ~(3U << id % 4 * 2)) | (unsigned)state << id % 4 * 2);
}

/* Converts `sender` from runs to a table, unless it has one. Returns false if allocation fails. */
static bool ensure_table(struct sender *sender) {
    uint8_t *table = sender->table != NULL ? sender->table : calloc(1, TABLE_BYTES);
    uint32_t known_count = sender->table == NULL ? (uint32_t)(sender->dispatched_count + sender->acked_count) : 0;
    for (uint32_t age = 0; table != NULL && age < known_count; age++)
        write_state(table, sender->highest_id - age, get_state(sender, sender->highest_id - age));
    sender->table = table;
    return table != NULL;
}

static void set_runs(struct sender *sender, uint32_t acked_count, uint32_t dispatched_count) {
    dispatched_count = MIN(dispatched_count, (uint32_t)DEDUP_WINDOW_IDS);
    sender->dispatched_count = dispatched_count & RUN_MASK;
    sender->acked_count = MIN(acked_count, DEDUP_WINDOW_IDS - dispatched_count) & RUN_MASK;
}

static void set_first_transmission_count(struct sender *sender, uint32_t count) {
    sender->first_transmission_count = MIN(count, (uint32_t)MAX_FIRST_TRANSMISSIONS) & MAX_FIRST_TRANSMISSIONS;
}

/* Clears all ids of `sender`, and makes `id` the next expected. */
static void reset_sender(struct sender *sender, uint32_t id) {
    free(sender->table);
    sender->table = NULL;
    sender->highest_id = id - 1;
    set_runs(sender, 0, 0);
    set_first_transmission_count(sender, MAX_FIRST_TRANSMISSIONS);
}

/* Returns whether `id` comes from a new run of the sending program: it is far outside the window, or it is a second
 * copy flagged as the first transmission, which one run sends only once. */
static bool has_sender_restarted(const struct sender *sender, uint32_t id, bool is_first_transmission) {
    uint32_t age = sender->highest_id - id;
    if (age >= DEDUP_WINDOW_IDS)
        return id - sender->highest_id >= DEDUP_WINDOW_IDS;
    return is_first_transmission && age < sender->first_transmission_count && get_state(sender, id) != DELIVERY_UNSEEN;
}

static bool mark_dispatched(struct sender *sender, uint32_t id, bool is_first_transmission) {
    uint32_t advance = id - sender->highest_id < DEDUP_WINDOW_IDS ? id - sender->highest_id : 0;
    if (sender->table == NULL && advance == 1) {
        set_runs(sender, sender->acked_count, sender->dispatched_count + 1U);
    } else if (ensure_table(sender)) {
        for (uint32_t i = 1; i < advance; i++)
            write_state(sender->table, sender->highest_id + i, DELIVERY_UNSEEN);
        write_state(sender->table, id, DELIVERY_DISPATCHED);
    } else {
        return false;
    }
    sender->highest_id += advance;
    set_first_transmission_count(sender, MIN(sender->first_transmission_count + advance,
                                             is_first_transmission ? UINT32_MAX : sender->highest_id - id));
    return true;
}

static bool update_state(struct sender *sender, uint32_t id, enum delivery_state state) {
    if (sender->table == NULL && state == DELIVERY_ACKED && sender->highest_id - id == sender->dispatched_count - 1U) {
        set_runs(sender, sender->acked_count + 1U, sender->dispatched_count - 1U);
    } else if (sender->table == NULL && state == DELIVERY_UNSEEN && id == sender->highest_id) {
        set_runs(sender, sender->acked_count, sender->dispatched_count - 1U);
        set_first_transmission_count(sender, sender->first_transmission_count -
                                                 (sender->first_transmission_count > 0 ? 1U : 0U));
        sender->highest_id--;
    } else if (ensure_table(sender)) {
        write_state(sender->table, id, state);
    } else {
        return false;
    }
    return true;
}

/* ---- Fair eviction between names ---- */

static size_t get_weight(const struct sender *sender) {
    return sender->table != NULL ? 1 + DEDUP_TABLE_WEIGHT : 1;
}

static size_t get_rank(size_t weight) {
    return MIN((size_t)(63 - __builtin_clzll(weight)), (size_t)DEDUP_RANK_COUNT - 1);
}

static struct name_usage *find_name(const struct dedup_cache *cache, uint64_t hash) {
    struct address_entry *table_entry = address_table_find(&cache->names, 0, (struct address){hash, 0});
    return table_entry != NULL ? CONTAINER_OF(table_entry, struct name_usage, table_entry) : NULL;
}

static struct sender *find_sender(const struct dedup_cache *cache, struct message_id message) {
    struct address_entry *table_entry = address_table_find(&cache->senders, message.port, message.peer);
    return table_entry != NULL ? CONTAINER_OF(table_entry, struct sender, table_entry) : NULL;
}

/* Adjusts the weight of `name`, and makes it the most recently used of its rank. Frees it if its weight becomes 0. */
static void update_weight(struct dedup_cache *cache, struct name_usage *name, size_t removed_weight,
                          size_t added_weight) {
    cache->weight += added_weight - removed_weight;
    name->weight += added_weight - removed_weight;
    list_remove(&name->rank_node);
    if (name->weight > 0) {
        list_append(&cache->ranks[get_rank(name->weight)], &name->rank_node);
    } else {
        address_table_remove(&cache->names, &name->table_entry);
        free(name);
    }
}

static void free_sender(struct address_entry *table_entry) {
    struct sender *sender = CONTAINER_OF(table_entry, struct sender, table_entry);
    free(sender->table);
    free(sender);
}

static void free_name(struct address_entry *table_entry) {
    free(CONTAINER_OF(table_entry, struct name_usage, table_entry));
}

/* Evicts senders until the total weight is within `capacity`. The name `current_hash`, which has just been used, is
 * chosen first if it is in the top rank, but its most recent sender is never evicted. */
static void evict_to_capacity(struct dedup_cache *cache, uint64_t current_hash, size_t capacity) {
    for (struct name_usage *current_name;
         cache->weight > capacity && (current_name = find_name(cache, current_hash)) != NULL;) {
        size_t rank = DEDUP_RANK_COUNT - 1;
        while (list_is_empty(&cache->ranks[rank]))
            rank--;
        bool has_others = current_name->senders.next != current_name->senders.previous;
        struct name_usage *name = has_others && get_rank(current_name->weight) == rank
                                      ? current_name
                                      : CONTAINER_OF(cache->ranks[rank].next, struct name_usage, rank_node);
        if (name == current_name && !has_others)
            return;
        struct sender *sender = CONTAINER_OF(list_pop_front(&name->senders), struct sender, lru_node);
        size_t weight = get_weight(sender);
        address_table_remove(&cache->senders, &sender->table_entry);
        free_sender(&sender->table_entry);
        update_weight(cache, name, weight, 0);
    }
}

static struct name_usage *add_name(struct dedup_cache *cache, uint64_t hash) {
    struct name_usage *name = calloc(1, sizeof *name);
    if (name == NULL)
        return NULL;
    address_table_add(&cache->names, &name->table_entry, 0, (struct address){hash, 0});
    list_init(&name->senders);
    list_init(&name->rank_node);
    return name;
}

static struct sender *add_sender(struct dedup_cache *cache, struct message_id message) {
    struct sender *sender = calloc(1, sizeof *sender);
    if (sender == NULL)
        return NULL;
    address_table_add(&cache->senders, &sender->table_entry, message.port, message.peer);
    list_init(&sender->lru_node);
    reset_sender(sender, message.id);
    return sender;
}

void dedup_cache_init(struct dedup_cache *cache) {
    *cache = (struct dedup_cache){0};
    for (size_t rank = 0; rank < DEDUP_RANK_COUNT; rank++)
        list_init(&cache->ranks[rank]);
}

void dedup_cache_clear(struct dedup_cache *cache) {
    address_table_clear(&cache->senders, free_sender);
    address_table_clear(&cache->names, free_name);
    dedup_cache_init(cache);
}

bool dedup_cache_record_arrival(struct dedup_cache *cache, struct message_id message, bool is_first_transmission,
                                size_t capacity, enum delivery_state *state) {
    struct name_usage *name = find_name(cache, message.peer.name);
    if (name == NULL && (name = add_name(cache, message.peer.name)) == NULL)
        return false;
    struct sender *sender = find_sender(cache, message);
    size_t weight = sender != NULL ? get_weight(sender) : 0;
    if (sender == NULL && (sender = add_sender(cache, message)) == NULL) {
        update_weight(cache, name, 0, 0);
        return false;
    }
    if (has_sender_restarted(sender, message.id, is_first_transmission))
        reset_sender(sender, message.id);
    *state = get_state(sender, message.id);
    bool recorded = *state != DELIVERY_UNSEEN || mark_dispatched(sender, message.id, is_first_transmission);
    list_remove(&sender->lru_node);
    list_append(&name->senders, &sender->lru_node);
    update_weight(cache, name, weight, get_weight(sender));
    evict_to_capacity(cache, message.peer.name, capacity);
    return recorded;
}

enum delivery_state dedup_cache_get_state(const struct dedup_cache *cache, struct message_id message) {
    const struct sender *sender = find_sender(cache, message);
    return sender != NULL ? get_state(sender, message.id) : DELIVERY_UNSEEN;
}

bool dedup_cache_set_state(struct dedup_cache *cache, struct message_id message, enum delivery_state state) {
    struct sender *sender = find_sender(cache, message);
    if (sender == NULL || get_state(sender, message.id) != DELIVERY_DISPATCHED)
        return false;
    size_t weight = get_weight(sender);
    bool updated = update_state(sender, message.id, state);
    if (get_weight(sender) != weight)
        update_weight(cache, find_name(cache, message.peer.name), weight, get_weight(sender));
    return updated;
}

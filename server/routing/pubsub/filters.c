#include "server/routing/pubsub/filters.h"

/* A trie node. A level is identified by a keyed 64-bit hash; its text is not stored. */
struct trie_node {
    uint64_t hash; /* of the parent's hash and the level; for a root, of the group */
    uint32_t parent, child_count;
    uint32_t single_level_wildcard, multi_level_wildcard; /* the children for + and #, or TABLE_NONE */
    struct number_set members[2];                         /* subscribed sessions, indexed by no_local */
};

bool filters_init(struct filters *filters, const struct registry *registry, struct subscription_bloom_filter *bloom) {
    filters->hash_key = bloom != NULL ? bloom->key : registry->hash_key;
    filters->bloom = bloom;
    return table_init(&filters->nodes, 0, TABLE_INDEX_BITS - 1, &(size_t){sizeof(struct trie_node)}, 1) &&
           index_init(&filters->children, 6) && index_init(&filters->by_session, 8);
}

void filters_destroy(struct filters *filters) {
    index_destroy(&filters->by_session);
    index_destroy(&filters->children);
    table_destroy(&filters->nodes);
}

static struct trie_node *get_node(const struct filters *filters, uint32_t index) {
    return table_get_slot(&filters->nodes, index);
}

static uint64_t hash_level(const struct filters *filters, struct byte_span level) {
    return topic_hash_level(filters->hash_key, level);
}

static uint64_t hash_root(const struct filters *filters, uint64_t group) {
    return topic_hash_root(filters->hash_key, group);
}

static uint64_t hash_child(const struct trie_node *parent, uint64_t level) {
    return topic_hash_child(parent->hash, level);
}

static uint32_t find_node(const struct filters *filters, uint32_t parent, uint64_t hash) {
    INDEX_FOR_EACH (entry, &filters->children, hash) {
        const struct trie_node *node = get_node(filters, index_get_value(entry));
        if (node->hash == hash && node->parent == parent)
            return index_get_value(entry);
    }
    return TABLE_NONE;
}

static uint32_t add_node(struct filters *filters, uint32_t parent, uint64_t hash, struct byte_span level) {
    uint32_t index = index_alloc_slot(&filters->children, hash, &filters->nodes, 0, ALLOC_NEW_CLIENT);
    if (index == TABLE_NONE)
        return TABLE_NONE;
    *get_node(filters, index) = (struct trie_node){
        .hash = hash, .parent = parent, .single_level_wildcard = TABLE_NONE, .multi_level_wildcard = TABLE_NONE};
    if (parent != TABLE_NONE) {
        struct trie_node *parent_node = get_node(filters, parent);
        parent_node->child_count++;
        if (level_is_wildcard(level, '+') || level_is_wildcard(level, '#'))
            *(level_is_wildcard(level, '+') ? &parent_node->single_level_wildcard
                                            : &parent_node->multi_level_wildcard) = index;
    }
    return index;
}

/* Frees node `index` and then its ancestors, until one has children or subscribers. Accepts TABLE_NONE. */
static void prune_nodes(struct filters *filters, uint32_t index) {
    while (index != TABLE_NONE) {
        const struct trie_node *node = get_node(filters, index);
        uint32_t parent = node->parent;
        if (node->child_count > 0 || !number_set_is_empty(&node->members[0]) || !number_set_is_empty(&node->members[1]))
            return;
        if (parent != TABLE_NONE) {
            struct trie_node *parent_node = get_node(filters, parent);
            parent_node->child_count--;
            parent_node->single_level_wildcard =
                parent_node->single_level_wildcard == index ? TABLE_NONE : parent_node->single_level_wildcard;
            parent_node->multi_level_wildcard =
                parent_node->multi_level_wildcard == index ? TABLE_NONE : parent_node->multi_level_wildcard;
        }
        index_remove(&filters->children, node->hash, index);
        table_free_slot(&filters->nodes, index);
        index = parent;
    }
}

/* Returns the node where `filter` ends, adding missing nodes if `create`. Returns TABLE_NONE if it is absent or
 * allocation fails. */
static uint32_t resolve_filter(struct filters *filters, uint64_t group, struct byte_span filter, bool create) {
    struct byte_span levels[1 + TOPIC_MAX_LEVELS] = {{0}};
    size_t count = 1 + topic_split_levels(filter, levels + 1);
    uint32_t parent = TABLE_NONE;
    for (size_t i = 0; i < count; i++) {
        uint64_t hash =
            i == 0 ? hash_root(filters, group) : hash_child(get_node(filters, parent), hash_level(filters, levels[i]));
        uint32_t index = find_node(filters, parent, hash);
        if (index == TABLE_NONE && (!create || (index = add_node(filters, parent, hash, levels[i])) == TABLE_NONE)) {
            prune_nodes(filters, parent);
            return TABLE_NONE;
        }
        parent = index;
    }
    return parent;
}

static uint64_t count_subscriptions(const struct filters *filters, uint32_t session) {
    uint64_t count = 0, hash = session_hash_index(session);
    INDEX_FOR_EACH (entry, &filters->by_session, hash)
        count++;
    return count;
}

static struct number_set *get_members(const struct filters *filters, uint32_t subscription_key) {
    return &get_node(filters, subscription_key / 2)->members[subscription_key % 2];
}

/* Adds `delta` to the Bloom filter counters of the filter that ends at node `index`, and of all its prefixes. */
static void update_bloom_filter(const struct filters *filters, uint32_t index, int delta) {
    if (filters->bloom == NULL)
        return;
    subscription_bloom_update(filters->bloom, topic_hash_end(get_node(filters, index)->hash), delta);
    for (; index != TABLE_NONE; index = get_node(filters, index)->parent)
        subscription_bloom_update(filters->bloom, get_node(filters, index)->hash, delta);
}

/* Removes a subscription of `session`. `subscription_key` is as in filters.by_session. */
static void remove_subscription(struct filters *filters, uint32_t session, uint32_t subscription_key) {
    uint64_t hash = session_hash_index(session);
    number_set_remove(get_members(filters, subscription_key), session);
    index_remove(&filters->by_session, hash, subscription_key);
    filters->count--;
    update_bloom_filter(filters, subscription_key / 2, -1);
    if (!index_entry_matches(index_seek(&filters->by_session, hash), hash))
        number_set_remove(&filters->subscribers, session);
    prune_nodes(filters, subscription_key / 2);
}

/* Adds a subscription of `session`. Returns false, after undoing any partial change, if allocation fails. */
static bool add_subscription(struct filters *filters, uint32_t session, uint32_t subscription_key) {
    if (!index_insert(&filters->by_session, session_hash_index(session), subscription_key, ALLOC_NEW_CLIENT)) {
        prune_nodes(filters, subscription_key / 2);
        return false;
    }
    filters->count++;
    update_bloom_filter(filters, subscription_key / 2, 1);
    if (number_set_add(get_members(filters, subscription_key), session, ALLOC_NEW_CLIENT) &&
        number_set_add(&filters->subscribers, session, ALLOC_NEW_CLIENT))
        return true;
    remove_subscription(filters, session, subscription_key);
    return false;
}

enum store_status filters_add(struct filters *filters, uint32_t session, uint64_t group, struct byte_span filter,
                              bool no_local, uint64_t max_subscriptions) {
    uint32_t index = resolve_filter(filters, group, filter, true), subscription_key = index * 2 + no_local;
    if (index == TABLE_NONE)
        return STORE_BUSY;
    if (number_set_contains(get_members(filters, subscription_key), session))
        return STORE_OK;
    bool replaces = number_set_contains(get_members(filters, subscription_key ^ 1), session);
    if (!replaces && count_subscriptions(filters, session) >= max_subscriptions) {
        prune_nodes(filters, index);
        return STORE_TOO_MANY_SUBSCRIPTIONS;
    }
    if (!add_subscription(filters, session, subscription_key))
        return STORE_BUSY;
    if (replaces)
        remove_subscription(filters, session, subscription_key ^ 1);
    return STORE_OK;
}

void filters_remove(struct filters *filters, uint32_t session, uint64_t group, struct byte_span filter) {
    uint32_t index = resolve_filter(filters, group, filter, false);
    for (uint32_t subscription_key = index * 2; index != TABLE_NONE && subscription_key < index * 2 + 2;
         subscription_key++)
        if (number_set_contains(get_members(filters, subscription_key), session)) {
            remove_subscription(filters, session, subscription_key);
            return;
        }
}

void filters_remove_session(struct filters *filters, uint32_t session) {
    uint64_t hash = session_hash_index(session);
    for (const uint64_t *entry; index_entry_matches(entry = index_seek(&filters->by_session, hash), hash);)
        remove_subscription(filters, session, index_get_value(entry));
}

void subscribers_destroy(struct subscribers *subscribers) {
    budget_free(subscribers->heap, subscribers->capacity * sizeof *subscribers->heap);
    subscribers->heap = NULL;
    subscribers->capacity = 0;
}

static bool grow_heap(struct subscribers *subscribers) {
    size_t capacity = 2 * subscribers->capacity + 8;
    struct set_cursor *heap = budget_alloc(capacity * sizeof *heap, ALLOC_ESSENTIAL);
    if (heap == NULL)
        return false;
    if (subscribers->count > 0)
        memcpy(heap, subscribers->heap, subscribers->count * sizeof *heap);
    subscribers_destroy(subscribers);
    subscribers->heap = heap;
    subscribers->capacity = capacity;
    return true;
}

struct hashed_topic filters_hash_topic(const struct filters *filters, uint64_t group, struct byte_span topic,
                                       uint64_t hash_buffer[1 + TOPIC_MAX_LEVELS]) {
    struct byte_span levels[TOPIC_MAX_LEVELS];
    size_t count = topic_split_levels(topic, levels);
    hash_buffer[0] = hash_root(filters, group);
    for (size_t i = 0; i < count; i++)
        hash_buffer[1 + i] = hash_level(filters, levels[i]);
    return (struct hashed_topic){hash_buffer, (uint32_t)count, topic_is_reserved(topic)};
}

static bool has_literal_children(const struct trie_node *node) {
    return node->child_count >
           (uint32_t)(node->single_level_wildcard != TABLE_NONE) + (node->multi_level_wildcard != TABLE_NONE);
}

/* A prefetch issued for a topic. The data is read in the next round. */
struct prefetch_step {
    const struct hashed_topic *topic;
    union {
        uint64_t hash;
        const struct trie_node *node;
        const struct set_word *word;
    };
    uint32_t depth;
    enum { STEP_HASH, STEP_NODE, STEP_WORD } kind;
};

struct prefetch_round {
    size_t count;
    struct prefetch_step steps[FILTERS_PREFETCH_STEPS];
};

static inline void add_step(struct prefetch_round *round, struct prefetch_step step, const void *address) {
    if (round->count == FILTERS_PREFETCH_STEPS)
        return;
    __builtin_prefetch(address);
    round->steps[round->count++] = step;
}

/* Adds a step to `round` that prefetches node `index`. Accepts TABLE_NONE. */
static inline void prefetch_node(const struct filters *filters, struct prefetch_round *round,
                                 const struct hashed_topic *topic, uint32_t index, uint32_t depth) {
    if (index == TABLE_NONE)
        return;
    const struct trie_node *node = get_node(filters, index);
    __builtin_prefetch((const uint8_t *)(node + 1) - 1);
    add_step(round, (struct prefetch_step){topic, {.node = node}, depth, STEP_NODE}, node);
}

static inline void prefetch_children(const struct filters *filters, struct prefetch_round *round,
                                     const struct prefetch_step *from) {
    const struct hashed_topic *topic = from->topic;
    const struct trie_node *node = from->node;
    prefetch_node(filters, round, topic, node->multi_level_wildcard, topic->level_count);
    if (from->depth == topic->level_count) {
        const struct set_word *words = node->members[number_set_is_empty(&node->members[0])].words;
        if (words != NULL)
            add_step(round, (struct prefetch_step){topic, {.word = words}, 0, STEP_WORD}, words);
        return;
    }
    prefetch_node(filters, round, topic, node->single_level_wildcard, from->depth + 1);
    if (has_literal_children(node)) {
        uint64_t hash = hash_child(node, topic->hashes[1 + from->depth]);
        const uint64_t *bucket = index_get_bucket(&filters->children, hash);
        __builtin_prefetch(bucket + 7); /* probing often continues into the next cache line */
        add_step(round, (struct prefetch_step){topic, {.hash = hash}, from->depth + 1, STEP_HASH}, bucket);
    }
}

size_t filters_prefetch(const struct filters *filters, const struct hashed_topic *const *topics, size_t count,
                        uint32_t sessions[FILTERS_PREFETCH_STEPS]) {
    struct prefetch_round rounds[2], *current = &rounds[0], *next = &rounds[1];
    size_t found_count = 0;
    current->count = 0;
    for (size_t i = 0; i < count; i++)
        prefetch_node(filters, current, topics[i], find_node(filters, TABLE_NONE, topics[i]->hashes[0]), 0);
    for (struct prefetch_round *done; current->count > 0; done = current, current = next, next = done) {
        next->count = 0;
        for (const struct prefetch_step *step = current->steps; step < current->steps + current->count; step++) {
            if (step->kind == STEP_NODE) {
                prefetch_children(filters, next, step);
            } else if (step->kind == STEP_HASH) {
                const uint64_t *entry = index_seek(&filters->children, step->hash);
                if (index_entry_matches(entry, step->hash))
                    prefetch_node(filters, next, step->topic, index_get_value(entry), step->depth);
            } else if (step->word->bits != 0 && found_count < FILTERS_PREFETCH_STEPS) {
                sessions[found_count++] = step->word->base + (uint32_t)__builtin_ctz(step->word->bits);
            }
        }
    }
    return found_count;
}

struct match_context {
    struct subscribers *subscribers;
    const struct filters *filters;
    uint32_t start_index;
    const struct hashed_topic *topic;
};

/* Appends cursors over the subscribers of node `index` to the heap array. Accepts TABLE_NONE. Returns false if
 * allocation fails. */
static bool push_members(const struct match_context *match, uint32_t index) {
    struct subscribers *subscribers = match->subscribers;
    for (int no_local = 0; index != TABLE_NONE && no_local < 2; no_local++) {
        const struct number_set *set = &get_node(match->filters, index)->members[no_local];
        uint32_t word_index = number_set_seek(set, match->start_index);
        if (word_index == set->length)
            continue;
        if (subscribers->count == subscribers->capacity && !grow_heap(subscribers))
            return false;
        subscribers->heap[subscribers->count++] =
            (struct set_cursor){set->words + word_index, set->words + set->length, no_local};
    }
    return true;
}

/* Collects the matching subscribers under node `index`, which matched the topic's first `depth` levels. Accepts
 * TABLE_NONE. Returns false if allocation fails. */
static bool match_subtree(const struct match_context *match, uint32_t index, size_t depth) {
    if (index == TABLE_NONE)
        return true;
    const struct trie_node *node = get_node(match->filters, index);
    bool allow_wildcards = depth > 0 || !match->topic->is_reserved;
    match->subscribers->nodes_visited++;
    if (allow_wildcards && !push_members(match, node->multi_level_wildcard))
        return false;
    if (depth == match->topic->level_count)
        return push_members(match, index);
    return (!allow_wildcards || match_subtree(match, node->single_level_wildcard, depth + 1)) &&
           (!has_literal_children(node) ||
            match_subtree(match, find_node(match->filters, index, hash_child(node, match->topic->hashes[1 + depth])),
                          depth + 1));
}

static void sift_down(struct subscribers *subscribers, size_t index) {
    struct set_cursor *heap = subscribers->heap, moved = heap[index];
    for (size_t child; (child = 2 * index + 1) < subscribers->count; index = child) {
        child += child + 1 < subscribers->count && heap[child + 1].next->base < heap[child].next->base;
        if (moved.next->base <= heap[child].next->base)
            break;
        heap[index] = heap[child];
    }
    heap[index] = moved;
}

bool subscribers_find(struct subscribers *subscribers, const struct filters *filters, const struct hashed_topic *topic,
                      uint32_t start_index) {
    const struct match_context match = {subscribers, filters, start_index, topic};
    subscribers->count = subscribers->nodes_visited = 0;
    if (!match_subtree(&match, find_node(filters, TABLE_NONE, topic->hashes[0]), 0))
        return false;
    for (size_t index = subscribers->count / 2; index-- > 0;)
        sift_down(subscribers, index);
    return true;
}

bool subscribers_has_min_count(const struct subscribers *subscribers, size_t min_count) {
    size_t count = 0;
    for (size_t i = 0; i < subscribers->count; i++)
        for (const struct set_word *word = subscribers->heap[i].next; word < subscribers->heap[i].end; word++)
            if ((count += (size_t)__builtin_popcount(word->bits)) >= min_count)
                return true;
    return false;
}

/* May return a false negative if two topics reach the same filters in a different order. */
bool subscribers_have_same_filters(const struct subscribers *left, const struct subscribers *right) {
    size_t equal_count = 0;
    while (equal_count < MIN(left->count, right->count) &&
           left->heap[equal_count].next == right->heap[equal_count].next)
        equal_count++;
    return equal_count == left->count && equal_count == right->count;
}

bool subscribers_read_word(struct subscribers *subscribers, struct subscriber_word *word) {
    if (subscribers->count == 0)
        return false;
    struct set_cursor *top = subscribers->heap;
    uint32_t base = top->next->base, bits[2] = {0};
    while (subscribers->count > 0 && top->next->base == base) {
        bits[top->no_local] |= top->next->bits;
        if (++top->next == top->end)
            *top = subscribers->heap[--subscribers->count];
        if (subscribers->count > 1)
            sift_down(subscribers, 0);
    }
    *word = (struct subscriber_word){base, bits[0] | bits[1], bits[1] & ~bits[0]};
    return true;
}

#include "server/events/event_buffer.h"

#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/bytes.h"
#include "common/hash_table.h"

enum { POOL_SESSIONS, POOL_AUTHENTICATED_REFUSALS, POOL_OTHER_REFUSALS, POOL_COUNT };
enum { COPY_BATCH_SIZE = 64 }; /* events copied per lock acquisition, so that a reader never blocks a worker for long */

struct slot {
    struct buffered_event entry;
    uint64_t client_hash; /* a keyed hash */
    TAILQ_ENTRY(slot) by_age;
    struct hash_node by_client;
};

struct pool {
    struct slot *slots;
    struct hash_table by_client;
    TAILQ_HEAD(, slot) by_age;
    uint32_t used_count;
};

struct event_buffer {
    pthread_mutex_t mutex;
    uint8_t key[crypto_shorthash_KEYBYTES];
    uint32_t pool_capacity;
    uint64_t last_sequence, evicted_count;
    struct pool pools[POOL_COUNT];
};

struct event_buffer *event_buffer_new(uint32_t pool_capacity) {
    struct event_buffer *buffer = malloc(sizeof *buffer);
    if (buffer == NULL)
        return NULL;
    *buffer = (struct event_buffer){.mutex = PTHREAD_MUTEX_INITIALIZER, .pool_capacity = pool_capacity};
    crypto_shorthash_keygen(buffer->key);
    for (struct pool *pool = buffer->pools; pool < buffer->pools + POOL_COUNT; pool++) {
        TAILQ_INIT(&pool->by_age);
        pool->slots = calloc(pool_capacity, sizeof *pool->slots);
        if (pool->slots == NULL) {
            event_buffer_free(buffer);
            return NULL;
        }
    }
    /* Every relay fills this pool, so fault its pages in now rather than under memory pressure. */
    explicit_bzero(buffer->pools[POOL_SESSIONS].slots, pool_capacity * sizeof(struct slot));
    return buffer;
}

void event_buffer_free(struct event_buffer *buffer) {
    for (size_t i = 0; buffer != NULL && i < POOL_COUNT; i++) {
        free(buffer->pools[i].slots);
        hash_table_clear(&buffer->pools[i].by_client);
    }
    free(buffer);
}

/* Returns a keyed hash that identifies the client: of the name if it is authenticated, otherwise of the claimed name
 * and the IP address. */
static uint64_t hash_client(const struct event_buffer *buffer, const struct event *event) {
    uint8_t bytes[2 * NAME_BYTES + sizeof event->ip], hash[crypto_shorthash_BYTES];
    uint8_t *end = mempcpy(bytes, event->name, strlen(event->name) + 1);
    end = mempcpy(end, event->group, strlen(event->group) + 1);
    end = mempcpy(end, &event->ip, event->is_authenticated ? 0 : sizeof event->ip);
    crypto_shorthash(hash, bytes, (size_t)(end - bytes), buffer->key);
    return load_be64(hash);
}

static bool is_similar(const struct event *a, const struct event *b) {
    return a->kind == b->kind && a->reason == b->reason && a->request == b->request;
}

/* Returns the slot with the earlier event. `oldest` may be NULL. */
static struct slot *select_older(struct slot *oldest, struct slot *slot) {
    return oldest != NULL && oldest->entry.sequence < slot->entry.sequence ? oldest : slot;
}

/* Returns the slot to evict for `event`, or NULL if a free slot may be used. */
static struct slot *choose_victim(const struct event_buffer *buffer, struct pool *pool, uint64_t client_hash,
                                  const struct event *event) {
    struct slot *oldest_own = NULL, *oldest_similar = NULL;
    unsigned own_count = 0;
    HASH_TABLE_FOR_EACH (node, &pool->by_client, client_hash, 0) {
        struct slot *slot = CONTAINER_OF(node, struct slot, by_client);
        if (slot->client_hash == client_hash) {
            own_count++;
            oldest_own = select_older(oldest_own, slot);
            oldest_similar =
                is_similar(&slot->entry.event, event) ? select_older(oldest_similar, slot) : oldest_similar;
        }
    }
    if (own_count < EVENT_BUFFER_MAX_PER_CLIENT && pool->used_count < buffer->pool_capacity)
        return NULL;
    return oldest_similar != NULL                     ? oldest_similar
           : own_count >= EVENT_BUFFER_MAX_PER_CLIENT ? oldest_own
                                                      : TAILQ_FIRST(&pool->by_age);
}

void event_buffer_add(struct event_buffer *buffer, const struct event *event) {
    uint64_t client_hash = hash_client(buffer, event), duplicate_count = 0;
    struct pool *pool = &buffer->pools[!event_is_refusal(event)  ? POOL_SESSIONS
                                       : event->is_authenticated ? POOL_AUTHENTICATED_REFUSALS
                                                                 : POOL_OTHER_REFUSALS];
    pthread_mutex_lock(&buffer->mutex);
    struct slot *slot = choose_victim(buffer, pool, client_hash, event);
    if (slot == NULL) {
        slot = &pool->slots[pool->used_count++];
    } else {
        duplicate_count = slot->client_hash == client_hash && is_similar(&slot->entry.event, event)
                              ? slot->entry.duplicate_count + 1
                              : 0;
        TAILQ_REMOVE(&pool->by_age, slot, by_age);
        hash_table_remove(&pool->by_client, &slot->by_client);
        buffer->evicted_count++;
    }
    slot->entry = (struct buffered_event){*event, ++buffer->last_sequence, duplicate_count};
    slot->client_hash = client_hash;
    TAILQ_INSERT_TAIL(&pool->by_age, slot, by_age);
    hash_table_insert(&pool->by_client, &slot->by_client, client_hash, 0);
    pthread_mutex_unlock(&buffer->mutex);
}

static int compare_by_sequence(const void *left, const void *right) {
    const struct buffered_event *a = left, *b = right;
    return (a->sequence > b->sequence) - (a->sequence < b->sequence);
}

bool event_buffer_list(struct event_buffer *buffer, uint64_t after_sequence, struct buffered_event_list *list) {
    pthread_mutex_lock(&buffer->mutex);
    *list = (struct buffered_event_list){.last_sequence = buffer->last_sequence};
    pthread_mutex_unlock(&buffer->mutex);
    if (after_sequence >= list->last_sequence)
        return true;
    list->events = malloc(MIN(list->last_sequence - after_sequence, (uint64_t)POOL_COUNT * buffer->pool_capacity) *
                          sizeof *list->events);
    if (list->events == NULL)
        return false;
    for (const struct pool *pool = buffer->pools; pool < buffer->pools + POOL_COUNT; pool++) {
        for (uint32_t first = 0; first < buffer->pool_capacity; first += COPY_BATCH_SIZE) {
            pthread_mutex_lock(&buffer->mutex);
            for (uint32_t i = first; i < MIN(first + COPY_BATCH_SIZE, pool->used_count); i++)
                if (pool->slots[i].entry.sequence > after_sequence &&
                    pool->slots[i].entry.sequence <= list->last_sequence)
                    list->events[list->count++] = pool->slots[i].entry;
            pthread_mutex_unlock(&buffer->mutex);
        }
    }
    qsort(list->events, list->count, sizeof *list->events, compare_by_sequence);
    return true;
}

uint64_t event_buffer_get_evicted_count(struct event_buffer *buffer) {
    pthread_mutex_lock(&buffer->mutex);
    uint64_t evicted_count = buffer->evicted_count;
    pthread_mutex_unlock(&buffer->mutex);
    return evicted_count;
}

/* WHOIS lookups from hash to name, with retransmission and an LRU cache of the results. */
#include "client/lib/messages/names.h"

#include <stdio.h>
#include <stdlib.h>

#include "client/lib/reliability/address_table.h"
#include "client/lib/reliability/retransmit.h"
#include "common/list.h"

enum {
    MAX_PENDING_CALLS = 256, /* throng_whois calls without a response */
    TCP_WINDOW = 4096,
    UDP_WINDOW = 48, /* smaller than the replay window */
    MAX_CACHED_NAMES = 16384,
};

enum name_state { NAME_QUEUED, NAME_IN_FLIGHT, NAME_RESOLVED };

struct name_entry {
    struct address_entry table_entry;
    struct list link; /* in `queued` or `in_flight`; in `unused` once resolved and unreferenced */
    uint64_t first_sent_ms, sent_ms;
    uint32_t reference_count, pending_calls;
    enum name_state state;
    bool retransmitted;
    char text[NAME_BYTES];
};

struct names {
    struct module module;
    struct address_table entries;
    struct list queued, in_flight, unused; /* oldest first */
    size_t in_flight_count, unused_count, pending_calls;
    struct round_trip round_trip;
};

static struct name_entry *entry_from_node(struct list *node) {
    return CONTAINER_OF(node, struct name_entry, link);
}

static struct name_entry *find_entry(const struct names *names, uint64_t hash) {
    struct address_entry *table_entry = address_table_find(&names->entries, 0, (struct address){hash, 0});
    return table_entry != NULL ? CONTAINER_OF(table_entry, struct name_entry, table_entry) : NULL;
}

static void free_entry(struct address_entry *table_entry) {
    free(CONTAINER_OF(table_entry, struct name_entry, table_entry));
}

/* Drops a reference. An unreferenced entry is cached if it has a name, and otherwise freed. */
static void release_entry(struct names *names, struct name_entry *entry) {
    if (--entry->reference_count > 0)
        return;
    names->in_flight_count -= entry->state == NAME_IN_FLIGHT;
    list_remove(&entry->link);
    if (entry->state == NAME_RESOLVED && entry->text[0] != '\0') {
        list_append(&names->unused, &entry->link);
        if (++names->unused_count <= MAX_CACHED_NAMES)
            return;
        entry = entry_from_node(list_pop_front(&names->unused));
        names->unused_count--;
    }
    address_table_remove(&names->entries, &entry->table_entry);
    free_entry(&entry->table_entry);
}

static void queue_lookup(struct names *names, struct name_entry *entry) {
    names->in_flight_count -= entry->state == NAME_IN_FLIGHT;
    entry->state = NAME_QUEUED;
    list_remove(&entry->link);
    list_append(&names->queued, &entry->link);
}

static void handle_response(struct names *names, struct name_entry *entry, const char *text) {
    struct throng *client = names->module.client;
    uint64_t now_ms = client_now_ms(client), hash = entry->table_entry.name;
    uint32_t pending_calls = entry->pending_calls;
    if (entry->state == NAME_IN_FLIGHT) {
        round_trip_record_response(&names->round_trip, now_ms - entry->first_sent_ms, now_ms - entry->sent_ms);
        names->in_flight_count--;
    }
    if (text[0] != '\0') /* A cached name stays valid after its client disconnects. */
        snprintf(entry->text, sizeof entry->text, "%s", text);
    list_remove(&entry->link);
    entry->state = NAME_RESOLVED;
    entry->retransmitted = false;
    entry->pending_calls = 0;
    names->pending_calls -= pending_calls;
    if (pending_calls > 0) {
        release_entry(names, entry);
        client_notify_writable(client);
    }
    while (pending_calls-- > 0)
        client_emit_event(client, (struct throng_event){.type = THRONG_EVENT_NAME, .peer.name = hash, .text = text});
}

static bool on_event(struct module *module, const struct endpoint_event *event) {
    struct names *names = CONTAINER_OF(module, struct names, module);
    struct name_entry *entry = event->type == ENDPOINT_WHOIS ? find_entry(names, event->peer.name) : NULL;
    if (entry != NULL && entry->state != NAME_RESOLVED)
        handle_response(names, entry, event->name);
    return event->type == ENDPOINT_WHOIS;
}

static void on_disconnect(struct module *module, const struct client_error *error) {
    struct names *names = CONTAINER_OF(module, struct names, module);
    (void)error;
    while (!list_is_empty(&names->in_flight))
        queue_lookup(names, entry_from_node(names->in_flight.next));
}

static uint64_t get_retransmit_deadline(const struct names *names) {
    return list_is_empty(&names->in_flight) ? UINT64_MAX
                                            : get_retransmit_ms(names->module.client, &names->round_trip,
                                                                entry_from_node(names->in_flight.next)->sent_ms);
}

static uint64_t on_iteration(struct module *module, uint64_t now_ms) {
    struct names *names = CONTAINER_OF(module, struct names, module);
    struct throng *client = module->client;
    if (now_ms >= get_retransmit_deadline(names)) {
        while (now_ms >= get_retransmit_deadline(names)) {
            entry_from_node(names->in_flight.next)->retransmitted = true;
            queue_lookup(names, entry_from_node(names->in_flight.next));
        }
        round_trip_back_off(&names->round_trip);
    }
    uint32_t port;
    size_t window = client_is_udp(client) ? UDP_WINDOW : TCP_WINDOW;
    while (!list_is_empty(&names->queued) && names->in_flight_count < window && client_is_writable(client) &&
           gateway_find_open_port(client, &port)) {
        struct name_entry *entry = entry_from_node(names->queued.next);
        if (endpoint_send_whois(client_get_endpoint(client), port, entry->table_entry.name) != ENDPOINT_OK)
            break;
        list_append(&names->in_flight, list_pop_front(&names->queued));
        names->in_flight_count++;
        entry->state = NAME_IN_FLIGHT;
        entry->sent_ms = now_ms;
        if (!entry->retransmitted)
            entry->first_sent_ms = now_ms;
    }
    return get_retransmit_deadline(names);
}

static void on_free(struct module *module) {
    struct names *names = CONTAINER_OF(module, struct names, module);
    address_table_clear(&names->entries, free_entry);
    free(names);
}

static const struct module_ops names_ops = {on_event, on_disconnect, on_iteration, on_free};

static struct names *get_or_create_names(struct throng *client) {
    struct module *module = client_find_module(client, &names_ops);
    struct names *names = module != NULL ? CONTAINER_OF(module, struct names, module) : calloc(1, sizeof *names);
    if (module == NULL && names != NULL) {
        list_init(&names->queued);
        list_init(&names->in_flight);
        list_init(&names->unused);
        client_attach_module(client, &names->module, &names_ops);
    }
    return names;
}

static struct name_entry *add_entry(struct names *names, uint64_t hash) {
    struct name_entry *entry = calloc(1, sizeof *entry);
    if (entry == NULL)
        return NULL;
    address_table_add(&names->entries, &entry->table_entry, 0, (struct address){hash, 0});
    list_init(&entry->link);
    queue_lookup(names, entry);
    return entry;
}

struct name_entry *names_acquire(struct throng *client, uint64_t hash) {
    struct names *names = get_or_create_names(client);
    struct name_entry *entry = names != NULL ? find_entry(names, hash) : NULL;
    if (entry == NULL && (names == NULL || (entry = add_entry(names, hash)) == NULL))
        return NULL;
    if (entry->reference_count++ == 0 && entry->state == NAME_RESOLVED) {
        list_remove(&entry->link);
        names->unused_count--;
    }
    if (entry->state == NAME_RESOLVED && entry->text[0] == '\0')
        queue_lookup(names, entry);
    client_schedule_iteration(client);
    return entry;
}

void names_release(struct throng *client, struct name_entry *entry) {
    release_entry(get_or_create_names(client), entry);
}

const char *names_get_text(const struct name_entry *entry) {
    return entry->state == NAME_RESOLVED || entry->text[0] != '\0' ? entry->text : NULL;
}

/* Bypasses the cache, because the response also says whether the name is online. */
enum throng_status throng_whois(struct throng *client, uint32_t port, uint64_t name) {
    if (client_is_closed(client) || (client_is_gateway(client) && !gateway_is_port_requested(client, port)))
        return THRONG_ERR_CLOSED;
    struct names *names = get_or_create_names(client);
    if (names != NULL && names->pending_calls == MAX_PENDING_CALLS)
        return client_report_would_block(client);
    struct name_entry *entry = names != NULL ? names_acquire(client, name) : NULL;
    if (entry == NULL)
        return THRONG_ERR_NOMEM;
    entry->reference_count -= entry->pending_calls++ > 0; /* all pending calls share one reference */
    names->pending_calls++;
    if (entry->state == NAME_RESOLVED)
        queue_lookup(names, entry);
    return THRONG_OK;
}

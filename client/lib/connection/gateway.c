/* The port ranges that a gateway is configured to hold. They are requested again on each link. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/lib/connection/module.h"
#include "common/array.h"

struct port_range {
    uint32_t first, last;
    bool requested; /* on the current link */
};

struct gateway {
    struct module module;
    struct port_range *ranges; /* sorted and disjoint */
    size_t count, capacity;
    bool all_requested;
};

/* Returns the index of the first range that ends at or after `port`, or `count` if there is none. */
static size_t find_range_index(const struct gateway *gateway, uint32_t port) {
    size_t low = 0, high = gateway->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (gateway->ranges[middle].last < port)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool insert_range(struct gateway *gateway, size_t index, struct port_range range) {
    if (!ARRAY_RESERVE(gateway->ranges, gateway->capacity, gateway->count + 1))
        return false;
    memmove(gateway->ranges + index + 1, gateway->ranges + index, (gateway->count++ - index) * sizeof range);
    gateway->ranges[index] = range;
    return true;
}

/* Removes `port` from the ranges, splitting one if necessary. Returns false if allocation fails. */
static bool remove_port(struct gateway *gateway, uint32_t port) {
    size_t index = find_range_index(gateway, port);
    if (index == gateway->count || gateway->ranges[index].first > port)
        return true;
    struct port_range range = gateway->ranges[index];
    if (range.first == range.last)
        memmove(gateway->ranges + index, gateway->ranges + index + 1, (--gateway->count - index) * sizeof range);
    else if (port == range.first)
        gateway->ranges[index].first++;
    else if (port == range.last ||
             insert_range(gateway, index + 1, (struct port_range){port + 1, range.last, range.requested}))
        gateway->ranges[index].last = port - 1;
    else
        return false;
    return true;
}

static bool on_event(struct module *module, const struct endpoint_event *event) {
    if (event->type != ENDPOINT_OPENED && event->type != ENDPOINT_PORT_CLOSED)
        return false;
    struct throng_event public_event = {.type = THRONG_EVENT_PORTS_OPENED, .port = event->port, .count = event->count};
    if (event->type == ENDPOINT_PORT_CLOSED) {
        public_event.type = THRONG_EVENT_PORT_CLOSED;
        if (event->refusal->reason != WIRE__REASON__GOODBYE)
            remove_port(CONTAINER_OF(module, struct gateway, module), event->port);
    }
    if (event->refusal != NULL) {
        public_event.status = event->refusal->reason == WIRE__REASON__GOODBYE ? THRONG_OK : THRONG_ERR_REFUSED;
        public_event.reason = reason_get_label(event->refusal->reason);
        public_event.text = event->refusal->text;
    }
    struct error text;
    if (event->type == ENDPOINT_PORT_CLOSED && event->refusal->reason == WIRE__REASON__REPLACED) {
        error_format(&text,
                     "another program with the name %s has taken port %" PRIu32 "; give it a port that this gateway "
                     "does not use, or a name of its own, and then open the port again",
                     client_get_profile(module->client)->credential.name, event->port);
        public_event.text = text.text;
    }
    client_emit_event(module->client, public_event);
    return false;
}

static void on_disconnect(struct module *module, const struct client_error *error) {
    struct gateway *gateway = CONTAINER_OF(module, struct gateway, module);
    (void)error;
    for (size_t i = 0; i < gateway->count; i++)
        gateway->ranges[i].requested = false;
    gateway->all_requested = false;
}

static uint64_t on_iteration(struct module *module, uint64_t now_ms) {
    struct gateway *gateway = CONTAINER_OF(module, struct gateway, module);
    struct endpoint *endpoint = client_get_endpoint(module->client);
    (void)now_ms;
    if (endpoint == NULL || gateway->all_requested)
        return UINT64_MAX;
    for (struct port_range *range = gateway->ranges; range != gateway->ranges + gateway->count; range++) {
        if (!range->requested &&
            endpoint_open_ports(endpoint, range->first, range->last - range->first + 1) != ENDPOINT_OK)
            return UINT64_MAX;
        range->requested = true;
    }
    gateway->all_requested = true;
    return UINT64_MAX;
}

static void on_free(struct module *module) {
    struct gateway *gateway = CONTAINER_OF(module, struct gateway, module);
    free(gateway->ranges);
    free(gateway);
}

static const struct module_ops gateway_ops = {on_event, on_disconnect, on_iteration, on_free};

static struct gateway *find_gateway(const struct throng *client) {
    struct module *module = client_find_module(client, &gateway_ops);
    return module != NULL ? CONTAINER_OF(module, struct gateway, module) : NULL;
}

bool gateway_is_port_requested(const struct throng *client, uint32_t port) {
    const struct gateway *gateway = find_gateway(client);
    size_t index = gateway != NULL ? find_range_index(gateway, port) : 0;
    return gateway != NULL && index < gateway->count && gateway->ranges[index].first <= port;
}

bool gateway_find_open_port(const struct throng *client, uint32_t *port) {
    const struct gateway *gateway = find_gateway(client);
    const struct endpoint *endpoint = client_get_endpoint(client);
    *port = 0;
    for (size_t i = 0; gateway != NULL && endpoint != NULL && i < gateway->count; i++) {
        *port = gateway->ranges[i].first;
        if (endpoint_has_port(endpoint, *port))
            return true;
    }
    return !client_is_gateway(client);
}

enum throng_status throng_open_ports(struct throng *client, uint32_t first_port, uint32_t count) {
    if (client_is_closed(client))
        return THRONG_ERR_CLOSED;
    if (!client_is_gateway(client) || count == 0 || count - 1 > UINT32_MAX - first_port)
        return THRONG_ERR_INVALID;
    struct gateway *gateway = find_gateway(client);
    if (gateway == NULL) {
        if ((gateway = calloc(1, sizeof *gateway)) == NULL)
            return THRONG_ERR_NOMEM;
        client_attach_module(client, &gateway->module, &gateway_ops);
    }
    struct port_range range = {first_port, first_port + (count - 1), false};
    size_t index = find_range_index(gateway, first_port);
    if (index < gateway->count && gateway->ranges[index].first <= range.last)
        return THRONG_ERR_INVALID;
    if (!insert_range(gateway, index, range))
        return THRONG_ERR_NOMEM;
    gateway->all_requested = false;
    client_schedule_iteration(client);
    return THRONG_OK;
}

enum throng_status throng_close_port(struct throng *client, uint32_t port) {
    if (client_is_closed(client) || !gateway_is_port_requested(client, port))
        return THRONG_ERR_CLOSED;
    struct gateway *gateway = find_gateway(client);
    bool requested = gateway->ranges[find_range_index(gateway, port)].requested;
    struct endpoint *endpoint = client_get_endpoint(client);
    if (requested && endpoint != NULL && endpoint_close_port(endpoint, port) != ENDPOINT_OK &&
        endpoint_is_opening(endpoint))
        return client_report_would_block(client);
    client_schedule_iteration(client);
    return remove_port(gateway, port) ? THRONG_OK : THRONG_ERR_NOMEM;
}

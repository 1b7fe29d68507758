/* A gateway's per-port sessions: open, rekey and close. */
#include <sodium.h>
#include <stdlib.h>

#include "proto/endpoint/internal.h"

/* Returns the directory entry for `port`, allocating the directory if necessary. Returns NULL if allocation fails. */
static struct ports_page **get_page_entry(struct ports *ports, uint32_t port) {
    struct ports_directory **directory = &ports->directories[port >> (PORTS_PAGE_BITS + PORTS_DIRECTORY_BITS)];
    if (*directory == NULL && (*directory = calloc(1, sizeof **directory)) == NULL)
        return NULL;
    return &(*directory)->pages[(port >> PORTS_PAGE_BITS) % PORTS_DIRECTORY_ENTRIES];
}

struct endpoint_session *ports_get_retiring_key(const struct endpoint *endpoint, uint32_t port) {
    const struct ports_page *page = ports_get_page(endpoint->ports, port);
    return page != NULL && page->retiring != NULL ? page->retiring[port % PORTS_PER_PAGE] : NULL;
}

static void free_retiring_key(struct endpoint *endpoint, uint32_t port) {
    struct endpoint_session *old = ports_get_retiring_key(endpoint, port);
    if (old == NULL)
        return;
    struct ports_page *page = ports_get_page(endpoint->ports, port);
    idmap_remove(&endpoint->ports->ids, old->id, port);
    endpoint_session_free(endpoint->engine, endpoint->suite, old);
    page->retiring[port % PORTS_PER_PAGE] = NULL;
    if (--page->retiring_count == 0) {
        free(page->retiring);
        page->retiring = NULL;
    }
}

/* Wipes the current and retiring keys of `port`. Does not free its page. */
static void clear_slot(struct endpoint *endpoint, uint32_t port) {
    struct endpoint_session *session = ports_get_slot(endpoint, port);
    free_retiring_key(endpoint, port);
    if (session->id == 0)
        return;
    idmap_remove(&endpoint->ports->ids, session->id, port);
    endpoint_session_wipe(endpoint->engine, endpoint->suite, session);
    ports_get_page(endpoint->ports, port)->session_count--;
}

static bool fill_slot(struct endpoint *endpoint, const struct grant *grant) {
    if (!endpoint_session_install(endpoint->engine, endpoint->suite, grant, ports_get_slot(endpoint, grant->port)))
        return false;
    ports_get_page(endpoint->ports, grant->port)->session_count++;
    return idmap_put(&endpoint->ports->ids, grant->session, grant->port);
}

static bool open_port(struct endpoint *endpoint, const struct grant *grant) {
    struct ports_page **page = get_page_entry(endpoint->ports, grant->port);
    if (page == NULL)
        return false;
    if (*page == NULL) {
        size_t bytes = sizeof **page + PORTS_PER_PAGE * endpoint_session_get_size(endpoint->suite);
        if ((*page = aligned_alloc(alignof(struct ports_page), bytes)) == NULL)
            return false;
        memset(*page, 0, bytes);
    }
    clear_slot(endpoint, grant->port);
    return fill_slot(endpoint, grant);
}

/* Switches a port to the key in `grant`, keeping the old key until the relay switches too. Ignores a stale grant.
 * Returns false if allocation fails. */
static bool rekey_port(struct endpoint *endpoint, const struct grant *grant) {
    uint32_t port;
    if (!idmap_get(&endpoint->ports->ids, grant->rekeyed_session, &port))
        return true; /* the session has already ended */
    struct endpoint_session *session = ports_get_slot(endpoint, port);
    if (session->id != grant->rekeyed_session || session->closing || session->awaiting_switch)
        return true;
    struct ports_page *page = ports_get_page(endpoint->ports, port);
    if (page->retiring == NULL && (page->retiring = calloc(PORTS_PER_PAGE, sizeof(struct endpoint_session *))) == NULL)
        return false;
    size_t size = endpoint_session_get_size(endpoint->suite);
    struct endpoint_session *old = malloc(size);
    if (old == NULL)
        return false;

    endpoint_send_simple_control(endpoint, session, WIRE__CONTROL__BODY_SWITCH_KEY, grant->session);
    engine_seal(endpoint->engine);
    page->retiring[port % PORTS_PER_PAGE] = memcpy(old, session, size);
    page->retiring_count++;
    sodium_memzero(session, size);
    page->session_count--;
    if (!endpoint_session_install(endpoint->engine, endpoint->suite, grant, session))
        return false;
    page->session_count++;
    session->awaiting_switch = true;
    endpoint->rekey_count++;
    if (!idmap_put(&endpoint->ports->ids, grant->session, port))
        return false;
    if (old->write_blocked)
        endpoint_emit_event(endpoint, &(struct endpoint_event){.type = ENDPOINT_WRITABLE, .port = port});
    return true;
}

bool endpoint_reserve_ports(struct endpoint *endpoint, size_t count) {
    return endpoint->ports == NULL || idmap_reserve(&endpoint->ports->ids, count);
}

Wire__Reason ports_handle_grants(struct endpoint *endpoint, const Wire__Grants *grants) {
    struct grant grant;
    Wire__Reason failure = WIRE__REASON__UNSPECIFIED;
    for (size_t i = 0; i < grants->n_grants && endpoint->state == STATE_READY && !failure; i++) {
        if (!grant_from_wire(grants->grants[i], endpoint->suite, &grant) || grant.session == grant.rekeyed_session)
            failure = WIRE__REASON__MALFORMED;
        else if (!(grant.rekeyed_session != 0 ? rekey_port : open_port)(endpoint, &grant))
            failure = WIRE__REASON__MEMORY_FULL;
    }
    sodium_memzero(&grant, sizeof grant);
    return failure;
}

void endpoint_discard_port(struct endpoint *endpoint, uint32_t port) {
    clear_slot(endpoint, port);
    struct ports_page **page = get_page_entry(endpoint->ports, port);
    if (page != NULL && (*page)->session_count == 0) {
        free((*page)->retiring);
        free(*page);
        *page = NULL;
    }
}

static void close_port(struct endpoint *endpoint, uint32_t port, struct refusal refusal) {
    endpoint_discard_port(endpoint, port);
    endpoint_emit_event(endpoint,
                        &(struct endpoint_event){.type = ENDPOINT_PORT_CLOSED, .port = port, .refusal = &refusal});
}

Wire__Reason ports_handle_control(struct endpoint *endpoint, uint32_t port, const struct endpoint_session *session,
                                  const Wire__Control *control) {
    struct endpoint_session *current = ports_get_slot(endpoint, port);
    if (control->body_case == WIRE__CONTROL__BODY_CLOSE) {
        close_port(endpoint, port, refusal_from_wire(control->close));
    } else if (control->body_case == WIRE__CONTROL__BODY_SWITCH_KEY) {
        if (session == current || control->switch_key != current->id)
            return WIRE__REASON__BAD_RENEWAL;
        current->awaiting_switch = false;
        free_retiring_key(endpoint, port);
    } else if (control->body_case == WIRE__CONTROL__BODY_PING && endpoint->state == STATE_READY && !current->closing) {
        endpoint_send_simple_control(endpoint, current, WIRE__CONTROL__BODY_PONG, control->ping);
    }
    return WIRE__REASON__UNSPECIFIED;
}

static void free_page(struct endpoint *endpoint, struct ports_page *page) {
    for (size_t i = 0; i < PORTS_PER_PAGE; i++) {
        struct endpoint_session *session =
            (struct endpoint_session *)(void *)(page->sessions + i * endpoint_session_get_size(endpoint->suite));
        if (session->id != 0)
            endpoint_session_wipe(endpoint->engine, endpoint->suite, session);
        if (page->retiring != NULL)
            endpoint_session_free(endpoint->engine, endpoint->suite, page->retiring[i]);
    }
    free(page->retiring);
    free(page);
}

void ports_free(struct endpoint *endpoint) {
    struct ports *ports = endpoint->ports;
    if (ports == NULL)
        return;
    for (size_t i = 0; i < PORTS_DIRECTORY_ENTRIES; i++) {
        for (size_t j = 0; ports->directories[i] != NULL && j < PORTS_DIRECTORY_ENTRIES; j++)
            if (ports->directories[i]->pages[j] != NULL)
                free_page(endpoint, ports->directories[i]->pages[j]);
        free(ports->directories[i]);
    }
    idmap_clear(&ports->ids);
    free(ports);
}

/* One connection, disconnection, refused handshake, denied request or mailbox overflow. */
#ifndef THRONG_SERVER_EVENTS_EVENT_H
#define THRONG_SERVER_EVENTS_EVENT_H

#include <jansson.h>

#include "common/netaddr.h"
#include "proto/wire/name.h"

enum event_kind {
    EVENT_CONNECTED,
    EVENT_DISCONNECTED,
    EVENT_REFUSED,
    EVENT_DENIED,   /* the relay refused a request of a connected client */
    EVENT_OVERFLOW, /* the name's mailbox could not accept a copy of a publication; the event has no source */
};

/* The type of request that EVENT_DENIED reports. */
enum event_request {
    EVENT_REQUEST_NONE,
    EVENT_REQUEST_SEND,
    EVENT_REQUEST_KEEP,
    EVENT_REQUEST_READ,
    EVENT_REQUEST_PUBLISH,
    EVENT_REQUEST_SUBSCRIBE,
    EVENT_REQUEST_STORE,
};

struct event {
    uint64_t time_us;
    char name[NAME_BYTES], group[NAME_BYTES]; /* empty if they are not known */
    struct in6_addr ip;
    uint16_t source_port;
    uint8_t kind;
    /* A Wire__Reason for EVENT_DISCONNECTED and EVENT_REFUSED, a notice for EVENT_REQUEST_SEND, and otherwise a
     * store_status. Unused for EVENT_CONNECTED. */
    uint8_t reason;
    uint8_t request; /* an event_request */
    bool is_udp;
    bool is_authenticated; /* the handshake's key has a valid credential for the name */
};

/* Returns whether the event reports something that the relay refused. */
static inline bool event_is_refusal(const struct event *event) {
    return event->kind != EVENT_CONNECTED && event->kind != EVENT_DISCONNECTED;
}

/* Returns the cause and the fix of a refusal that event_to_json wrote, as static text. NULL for any other event. */
const char *event_explain_refusal(const json_t *event);

/* Returns a new JSON object for `event`, or NULL if allocation fails. */
json_t *event_to_json(const struct event *event);

/* Returns `time_us` as a new JSON string in the log's format: "2030-01-31T12:00:00.000Z". */
json_t *event_time_to_json(uint64_t time_us);

#endif

#include "server/events/event.h"

#include <string.h>

#include "proto/identity/credential.h"
#include "proto/wire/reason.h"
#include "proto/wire/store.h"

static const char *const kind_labels[] = {"connected", "departed", "refused", "denied", "overflow"};
static const char *const request_labels[] = {nullptr, "send", "keep", "read", "publish", "subscribe", "store"};

/* The functions that describe one enumeration of reasons. */
struct reason_table {
    const char *(*get_label)(unsigned reason), *(*get_text)(unsigned reason);
};

static struct reason_table select_reason_table(enum event_kind kind, bool is_send) {
    if (kind != EVENT_DENIED && kind != EVENT_OVERFLOW)
        return (struct reason_table){reason_get_label, reason_get_text};
    return is_send ? (struct reason_table){notice_get_label, notice_get_text}
                   : (struct reason_table){store_status_get_label, store_status_get_text};
}

static bool has_string(const json_t *object, const char *key, const char *expected) {
    const char *text = json_string_value(json_object_get(object, key));
    return text != nullptr && strcmp(text, expected) == 0;
}

const char *event_explain_refusal(const json_t *event) {
    bool is_send = has_string(event, "request", request_labels[EVENT_REQUEST_SEND]);
    for (unsigned kind = EVENT_REFUSED; kind <= EVENT_OVERFLOW; kind++) {
        struct reason_table table = select_reason_table(kind, is_send);
        for (unsigned reason = 0; reason <= UINT8_MAX && has_string(event, "event", kind_labels[kind]); reason++)
            if (has_string(event, "reason", table.get_label(reason)))
                return table.get_text(reason);
    }
    return nullptr;
}

json_t *event_time_to_json(uint64_t time_us) {
    char text[CREDENTIAL_TIME_BYTES];
    credential_format_time(time_us / 1000000, text);
    return json_sprintf("%.*s.%03uZ", (int)strlen(text) - 1, text, (unsigned)(time_us / 1000 % 1000));
}

json_t *event_to_json(const struct event *event) {
    union netaddr source = {
        .v6 = {.sin6_family = AF_INET6, .sin6_addr = event->ip, .sin6_port = htons(event->source_port)}};
    bool has_name = event->name[0] != '\0';
    bool has_source = event->kind != EVENT_OVERFLOW;
    const char *transport = event->is_udp ? "udp" : "tcp";
    struct reason_table reasons = select_reason_table(event->kind, event->request == EVENT_REQUEST_SEND);
    return json_pack("{s:o, s:s, s:s?, s:s?, s:b, s:s?, s:s?, s:s*, s:s?}", "time", event_time_to_json(event->time_us),
                     "event", kind_labels[event->kind], "name", has_name ? event->name : NULL, "group",
                     has_name ? event->group : NULL, "proved", event->is_authenticated, "source",
                     has_source ? netaddr_format(&source, (char[NETADDR_TEXT_MAX]){0}) : NULL, "transport",
                     has_source ? transport : NULL, "request", request_labels[event->request], "reason",
                     event->kind != EVENT_CONNECTED ? reasons.get_label(event->reason) : NULL);
}

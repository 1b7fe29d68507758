#include "server/session/report.h"

#include "server/credentials/last_seen.h"
#include "server/events/events.h"
#include "server/session/last_record.h"

static void add_link_event(const struct sessions *sessions, const struct link *link, enum event_kind kind,
                           enum event_request request, unsigned reason) {
    struct event event = {.kind = (uint8_t)kind,
                          .request = (uint8_t)request,
                          .reason = (uint8_t)reason,
                          .ip = link->ip,
                          .source_port = link->port,
                          .is_udp = !link_is_tcp(link),
                          .is_authenticated = link->session != TABLE_NONE};
    if (event.is_authenticated) {
        const char *name = link_get_name(sessions, link)->text;
        memcpy(event.name, name, strlen(name));
        memcpy(event.group, link_get_policy(sessions, link)->group_text, NAME_BYTES);
    }
    events_add(&event);
}

void report_event(const struct sessions *sessions, const struct link *link, enum event_kind kind, Wire__Reason reason) {
    add_link_event(sessions, link, kind, EVENT_REQUEST_NONE, reason);
}

void report_denial(const struct sessions *sessions, const struct link *link, enum event_request request,
                   unsigned reason) {
    if (events_should_record_denial(link_get_name(sessions, link)->hash, request, reason))
        add_link_event(sessions, link, EVENT_DENIED, request, reason);
}

void report_last_seen(const struct sessions *sessions, const struct link *link) {
    const struct policy *policy = link_get_policy(sessions, link);
    struct session_key_ids keys = {link->identity.issued_us, key_get_id(policy->authority),
                                   key_get_id(policy->relay_key)};
    events_record_last_seen(link_get_name(sessions, link)->hash, 0, policy->unsaved ? NULL : &keys);
}

void report_last_record(const struct sessions *sessions, const struct link *link) {
    events_record_last_seen(link_get_name(sessions, link)->hash, link_get_idle_ms(sessions, link), nullptr);
}

/* Reports link events to server/events/. */
#ifndef THRONG_SERVER_SESSION_REPORT_H
#define THRONG_SERVER_SESSION_REPORT_H

#include "server/events/event.h"
#include "server/session/session.h"

/* Adds an event of `kind` for `link`. The event includes the name and group if the link has a session. */
void report_event(const struct sessions *sessions, const struct link *link, enum event_kind kind, Wire__Reason reason);

/* Reports that a request from `link`, which has a session, was refused. `reason` is a notice for EVENT_REQUEST_SEND and
 * otherwise a store_status. Rate-limited, so it may be called for every record. */
void report_denial(const struct sessions *sessions, const struct link *link, enum event_request request,
                   unsigned reason);

/* Records in seen.db that the client of `link` was seen now, and which keys it used unless it has not saved them. Call
 * only once it has used a newly granted key: until then its HELLO may be a replay, or it may have missed the WELCOME
 * and so not have saved the profile that it used. */
void report_last_seen(const struct sessions *sessions, const struct link *link);

/* Records in seen.db the time of the last record of `link`, which must be confirmed. */
void report_last_record(const struct sessions *sessions, const struct link *link);

#endif

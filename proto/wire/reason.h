/* Reasons for refusing a message or session, each with a label for metrics and JSON and a user-facing description. */
#ifndef THRONG_PROTO_WIRE_REASON_H
#define THRONG_PROTO_WIRE_REASON_H

#include <stdbool.h>
#include <stdint.h>

#include "throng.pb-c.h"

/* Why a message was not delivered. The values are part of the wire format. */
enum notice {
    NOTICE_NONE,
    NOTICE_OFFLINE,
    NOTICE_QUEUE_FULL,
    NOTICE_NOT_ALLOWED,
    NOTICE_TOO_LARGE,
    NOTICE_TOO_LARGE_FOR_UDP,
    NOTICE_RATE_LIMITED,
    NOTICE_BUSY,
    NOTICE_REPLACED,
    NOTICE_UNREACHABLE,
    NOTICE_DECLINED, /* by the receiver, not the relay */
    NOTICE_END
};

enum { REASON_END = WIRE__REASON__PROXY_HEADER + 1, REFUSAL_TEXT_MAX = 240 };

/* Returns the static label for `notice`, or "other" for an unknown value. */
const char *notice_get_label(unsigned notice);

/* Returns the static description of `notice`. Accepts unknown values. */
const char *notice_get_text(unsigned notice);

/* Returns the static label for `reason`, or "other" for an unknown value. */
const char *reason_get_label(unsigned reason);

/* Returns the static description of `reason`. Accepts unknown values. */
const char *reason_get_text(unsigned reason);

/* A decoded Refusal that owns its text, which is always printable ASCII. If `final` is set, the client must not
 * retry. */
struct refusal {
    Wire__Reason reason;
    uint32_t retry_after_ms;
    bool final;
    char text[REFUSAL_TEXT_MAX + 1];
};

/* Returns a refusal with the default text, retry delay and finality of `reason`. */
struct refusal refusal_from_reason(Wire__Reason reason);

/* Sets `*refusal` to the defaults of `reason` with a formatted text. Returns false, to allow `return
 * refusal_set(...)`. */
__attribute__((format(printf, 3, 4))) bool refusal_set(struct refusal *refusal, Wire__Reason reason, const char *format,
                                                       ...);

/* Returns the protobuf form of `refusal`, which borrows its text. */
Wire__Refusal refusal_to_wire(struct refusal *refusal);

/* Copies `wire`, truncating its text and replacing unprintable bytes with '?'. An empty text gets the reason's
 * default. */
struct refusal refusal_from_wire(const Wire__Refusal *wire);

#endif

#include "proto/wire/reason.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/bytes.h"

static const struct {
    const char *label, *text;
} notices[NOTICE_END] = {
    [NOTICE_NONE] = {"other", "the relay refused the message for a reason that this version does not know"},
    [NOTICE_OFFLINE] = {"offline", "the peer is offline, or not in this group; check its name and port"},
    [NOTICE_QUEUE_FULL] = {"queue_full", "the peer's queue is full; send more slowly, or try again later"},
    [NOTICE_NOT_ALLOWED] = {"not_allowed",
                            "this profile is not allowed to send to that name; renew it with --send-to or --to-anyone"},
    [NOTICE_TOO_LARGE] = {"too_large", "the message is too large; send at most 32768 bytes at a time"},
    [NOTICE_TOO_LARGE_FOR_UDP] = {"too_large_for_udp",
                                  "the message is too large for the peer's UDP datagrams; shorten it, or have the peer "
                                  "use TCP"},
    [NOTICE_RATE_LIMITED] = {"rate_limited", "this client is over the relay's rate limit; send more slowly"},
    [NOTICE_BUSY] = {"busy", "the relay is overloaded; try again later"},
    [NOTICE_REPLACED] = {"replaced", "another session has taken this client's address"},
    [NOTICE_UNREACHABLE] = {"unreachable", "the peer is not on this node and another node is unreachable, so the "
                                           "message may not have arrived; try again later"},
    [NOTICE_DECLINED] = {"declined", "the program at that address declined it: it accepts no messages, or failed to "
                                     "handle this one; check the port and that program"},
};

#define REASON(name) [WIRE__REASON__##name]
#define FINAL UINT32_MAX

static const struct {
    const char *label;
    uint32_t retry_after_ms;
    const char *text;
} reasons[REASON_END] = {
    REASON(UNSPECIFIED) = {"other", 0, "the relay gave a reason that this version does not know"},
    REASON(GOODBYE) = {"goodbye", 0, "the session was closed at the client's request"},
    REASON(BAD_HANDSHAKE) = {"bad_handshake", 0,
                             "the relay could not read the handshake: the profile has the wrong relay key; check the "
                             "relay's address, or enrol again"},
    REASON(BAD_VERSION) = {"bad_version", 0, "the relay uses another protocol version; upgrade the older side"},
    REASON(BAD_CREDENTIAL) = {"bad_credential", FINAL, "the credential is corrupt or forged; enrol again"},
    REASON(UNKNOWN_AUTHORITY) = {"unknown_authority", FINAL,
                                 "the relay does not trust the authority that signed the credential; enrol again"},
    REASON(EXPIRED) = {"expired", FINAL, "the credential has expired; ask the relay's operator to renew it"},
    REASON(NOT_YET_VALID) = {"not_yet_valid", 1000, "the credential is not yet valid; check the relay's clock"},
    REASON(REVOKED) = {"revoked", FINAL,
                       "the credential has been revoked; ask the relay's operator to enrol it with --replace"},
    REASON(SUITE_REFUSED) = {"suite_refused", FINAL, "the relay does not offer that suite; choose another"},
    REASON(QUOTA) = {"quota", 1000,
                     "this name has reached its session limit; close a session, or renew it with more --sessions"},
    REASON(BUSY) = {"busy", 500, "the relay is starting, or is busy with other handshakes; try again shortly"},
    REASON(MEMORY_FULL) = {"memory_full", 5000,
                           "the relay is at its memory budget; try again later, or raise relay.max_memory"},
    REASON(REPLACED) = {"replaced", FINAL,
                        "replaced by a newer session at the same address; give each client its own name or port"},
    REASON(SHUTDOWN) = {"shutdown", 0, "the relay is shutting down"},
    REASON(BAD_TAG) = {"bad_tag", 0, "a record failed authentication: it was corrupted or forged in transit"},
    REASON(BAD_SEQUENCE) = {"bad_sequence", 0, "a record was replayed, dropped or reordered in transit"},
    REASON(REFLECTED) = {"reflected", 0, "a record was reflected: it came back to the side that sealed it"},
    REASON(CUT_SHORT) = {"cut_short", 0, "the connection ended in the middle of a record"},
    REASON(MALFORMED) = {"malformed", 0, "a frame violated the protocol; check that both sides are throng"},
    REASON(UNKNOWN_SESSION) = {"unknown_session", 0, "a record named a session that does not exist on this link"},
    REASON(TIMEOUT) = {"timeout", 0, "timed out: nothing was received from the other side; check the network"},
    REASON(KEY_EXHAUSTED) = {"key_exhausted", 0, "the session's key reached its limit before a rekey completed"},
    REASON(BAD_RENEWAL) = {"bad_renewal", 0, "the rekey does not match the session that it names"},
    REASON(
        BAD_TICKET) = {"bad_ticket", 0,
                       "the ticket has expired, or the relay no longer has its key; a full handshake issues a new one"},
    REASON(PROXY_HEADER) = {"proxy_header", 0,
                            "a PROXY protocol header was unexpected or missing; a load balancer must send one if, and "
                            "only if, relay.balancers lists it"},
};

const char *notice_get_label(unsigned notice) {
    return notices[notice < NOTICE_END ? notice : 0].label;
}

const char *notice_get_text(unsigned notice) {
    return notices[notice < NOTICE_END ? notice : 0].text;
}

const char *reason_get_label(unsigned reason) {
    return reasons[reason < REASON_END ? reason : 0].label;
}

const char *reason_get_text(unsigned reason) {
    return reasons[reason < REASON_END ? reason : 0].text;
}

struct refusal refusal_from_reason(Wire__Reason reason) {
    uint32_t retry_after_ms = reasons[(unsigned)reason < REASON_END ? reason : 0].retry_after_ms;
    struct refusal refusal = {.reason = reason,
                              .retry_after_ms = retry_after_ms == FINAL ? 0 : retry_after_ms,
                              .final = retry_after_ms == FINAL};
    snprintf(refusal.text, sizeof refusal.text, "%s", reason_get_text((unsigned)reason));
    return refusal;
}

bool refusal_set(struct refusal *refusal, Wire__Reason reason, const char *format, ...) {
    *refusal = refusal_from_reason(reason);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(refusal->text, sizeof refusal->text, format, arguments);
    va_end(arguments);
    return false;
}

Wire__Refusal refusal_to_wire(struct refusal *refusal) {
    Wire__Refusal wire = WIRE__REFUSAL__INIT;
    wire.reason = refusal->reason;
    wire.text = (ProtobufCBinaryData){strlen(refusal->text), (uint8_t *)refusal->text};
    wire.retry_after_ms = refusal->retry_after_ms;
    wire.final = refusal->final;
    return wire;
}

struct refusal refusal_from_wire(const Wire__Refusal *wire) {
    struct refusal refusal = refusal_from_reason(wire->reason);
    refusal.retry_after_ms = wire->retry_after_ms;
    refusal.final = wire->final;
    size_t length = MIN(wire->text.len, (size_t)REFUSAL_TEXT_MAX);
    for (size_t i = 0; i < length; i++)
        refusal.text[i] = (char)(wire->text.data[i] >= ' ' && wire->text.data[i] <= '~' ? wire->text.data[i] : '?');
    if (length > 0)
        refusal.text[length] = '\0';
    return refusal;
}

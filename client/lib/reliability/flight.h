/* The send window and loss detection for messages to one peer.
 *
 * A sender cannot tell whether its peer uses UDP, or has lost a link with messages in transit, so it retransmits even
 * over TCP. But retransmitting a message that is merely queued would grow that queue. So a message is marked lost only
 * on evidence: the acknowledgement of a later message, the response to a probe, or a retransmit timeout scaled to the
 * peer's round-trip time and the message's size. */
#ifndef THRONG_CLIENT_LIB_RELIABILITY_FLIGHT_H
#define THRONG_CLIENT_LIB_RELIABILITY_FLIGHT_H

#include "client/lib/reliability/scheduler.h"
#include "proto/endpoint/round_trip.h"

enum { FLIGHT_INITIAL_WINDOW = 16 };

struct flight {
    struct destination destination;
    uint64_t acked_serial;                /* transmissions with a lower serial precede an acknowledged one */
    uint64_t wait_start_ms;               /* when the retransmit timer was last restarted */
    uint64_t last_probe_ms, probe_serial; /* the last probe's time, and the last serial sent before it */
    uint64_t first_probe_ms;              /* time of the oldest probe without a response, or 0 */
    struct round_trip round_trip;
    uint32_t last_ack_gap_ms;  /* how long the sender waited for the last acknowledgement */
    uint32_t max_acked_length; /* the round-trip estimate does not cover larger messages */
    uint32_t retransmit_burst; /* messages to retransmit at the next timeout */
};

/* Returns the oldest message in flight, or NULL if there is none. */
struct message *flight_get_oldest_in_flight(const struct flight *flight);

/* Records the acknowledgement of `message`: updates the round-trip estimate and grows the window up to `max_window`.
 * The caller removes the message. */
void flight_record_ack(struct flight *flight, const struct message *message, uint32_t max_window, uint64_t now_ms);

/* Returns the retransmit timeout for `message` in milliseconds. `base_timeout_ms` is the timeout for a small message,
 * and `total_timeout_ms` the time after which the caller fails the message. */
uint32_t flight_get_retransmit_timeout(const struct flight *flight, const struct message *message,
                                       uint32_t base_timeout_ms, uint32_t total_timeout_ms);

/* Returns whether to send a probe for `message` now, because it is too large to retransmit after only
 * `base_timeout_ms`. */
bool flight_is_probe_due(const struct flight *flight, const struct message *message, uint32_t base_timeout_ms,
                         uint64_t now_ms);

/* Records that a probe was sent at `now_ms`. */
void flight_record_probe(struct flight *flight, uint64_t now_ms);

/* Handles a probe response which reports that `message` has not arrived. */
void flight_handle_probe_miss(struct flight *flight, struct message *message, uint64_t now_ms);

/* Marks messages lost if a later transmission has been acknowledged and the reordering delay has passed. Shrinks the
 * window if it marks any. */
void flight_detect_loss_by_ack(struct flight *flight, uint64_t now_ms);

/* Marks up to `retransmit_burst` messages lost, among those sent before `before_ms`. If it marks any, it backs off the
 * timeout and shrinks the window. */
void flight_handle_retransmit_timeout(struct flight *flight, uint64_t before_ms, uint64_t now_ms);

#endif

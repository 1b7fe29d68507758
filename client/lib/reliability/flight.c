#include "client/lib/reliability/flight.h"

enum { REORDER_MS = 10, MAX_BACKOFF_EXPONENT = 10, PROBE_INTERVAL_MS = 1000, PROBE_THRESHOLD_BYTES = 1200 };

static struct message *message_from_node(const struct list *node) {
    return CONTAINER_OF(node, struct message, node);
}

struct message *flight_get_oldest_in_flight(const struct flight *flight) {
    for (const struct list *node = flight->destination.messages.next; flight->destination.in_flight_count > 0;
         node = node->next)
        if (message_from_node(node)->in_flight)
            return message_from_node(node);
    return NULL;
}

/* The acknowledgement may be for any copy, so it only implies the loss of messages sent before the first copy. While
 * only retransmissions are acknowledged, several messages may be missing, so the burst doubles each time. */
void flight_record_ack(struct flight *flight, const struct message *message, uint32_t max_window, uint64_t now_ms) {
    round_trip_record_response(&flight->round_trip, now_ms - message->first_sent_ms, now_ms - message->sent_ms);
    flight->retransmit_burst =
        message->serial == message->first_serial ? 1 : MIN(2 * flight->retransmit_burst, max_window);
    flight->acked_serial = MAX(flight->acked_serial, message->first_serial);
    flight->max_acked_length = MAX(flight->max_acked_length, message->length);
    flight->last_ack_gap_ms = (uint32_t)MIN(now_ms - flight->wait_start_ms, (uint64_t)ROUND_TRIP_MAX_MS);
    flight->wait_start_ms = now_ms;
    flight->first_probe_ms = 0;
    flight->destination.window = MIN(flight->destination.window + 1, max_window);
}

/* The cap leaves time for one retransmission within `total_timeout_ms`, unless the peer is known to be slower than
 * that. */
uint32_t flight_get_retransmit_timeout(const struct flight *flight, const struct message *message,
                                       uint32_t base_timeout_ms, uint32_t total_timeout_ms) {
    uint32_t unmeasured_bytes = message->length - MIN(message->length, flight->max_acked_length);
    uint32_t max_timeout_ms = MAX(total_timeout_ms / 3 * 2, flight->last_ack_gap_ms + flight->last_ack_gap_ms / 4);
    return MIN(base_timeout_ms + slow_link_get_transfer_ms(unmeasured_bytes), max_timeout_ms);
}

bool flight_is_probe_due(const struct flight *flight, const struct message *message, uint32_t base_timeout_ms,
                         uint64_t now_ms) {
    uint64_t since_ms = MAX(MAX(flight->wait_start_ms, flight->last_probe_ms), message->sent_ms);
    return message->length > flight->max_acked_length + PROBE_THRESHOLD_BYTES &&
           now_ms >= since_ms + MAX(base_timeout_ms, (uint32_t)PROBE_INTERVAL_MS);
}

void flight_record_probe(struct flight *flight, uint64_t now_ms) {
    flight->last_probe_ms = now_ms;
    if (flight->first_probe_ms == 0)
        flight->first_probe_ms = now_ms;
    flight->probe_serial = flight->destination.serial;
}

/* The response does not cover a copy sent after the last probe. Transmissions before the probe are treated as preceding
 * an acknowledged one. Responses to earlier probes are indistinguishable, so the next probe is delayed until those have
 * had time to arrive. */
void flight_handle_probe_miss(struct flight *flight, struct message *message, uint64_t now_ms) {
    if (message->serial > flight->probe_serial)
        return;
    if (flight->first_probe_ms != 0)
        flight->last_probe_ms = now_ms + (flight->last_probe_ms - flight->first_probe_ms);
    flight->first_probe_ms = 0;
    flight->acked_serial = MAX(flight->acked_serial, flight->probe_serial + 1);
    destination_mark_lost(&flight->destination, message);
}

static void shrink_window(struct flight *flight) {
    if (flight->destination.window > FLIGHT_INITIAL_WINDOW)
        flight->destination.window = MAX(flight->destination.window / 2, (uint32_t)FLIGHT_INITIAL_WINDOW);
}

/* The delay doubles with each copy, because an application may acknowledge later messages while it processes this
 * one. */
void flight_detect_loss_by_ack(struct flight *flight, uint64_t now_ms) {
    uint32_t previous_count = flight->destination.in_flight_count;
    uint64_t wait_ms = flight->round_trip.smoothed_ms + REORDER_MS;
    LIST_FOR_EACH (node, &flight->destination.messages) {
        struct message *message = message_from_node(node);
        if (message->in_flight && message->serial < flight->acked_serial &&
            now_ms - message->sent_ms >= wait_ms << MIN(message->outstanding_count - 1, (uint32_t)MAX_BACKOFF_EXPONENT))
            destination_mark_lost(&flight->destination, message);
    }
    if (flight->destination.in_flight_count < previous_count)
        shrink_window(flight);
}

void flight_handle_retransmit_timeout(struct flight *flight, uint64_t before_ms, uint64_t now_ms) {
    uint32_t remaining = flight->retransmit_burst;
    for (struct list *node = flight->destination.messages.next; node != &flight->destination.messages && remaining > 0;
         node = node->next) {
        if (message_from_node(node)->in_flight && message_from_node(node)->sent_ms < before_ms) {
            destination_mark_lost(&flight->destination, message_from_node(node));
            remaining--;
        }
    }
    if (remaining == flight->retransmit_burst)
        return;
    flight->wait_start_ms = now_ms;
    round_trip_back_off(&flight->round_trip);
    shrink_window(flight);
}

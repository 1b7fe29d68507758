#include "loadtest/fleet/fleet.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <uv.h>

#include "common/bytes.h"
#include "common/cli.h"
#include "common/clock.h"

/* Delivery state of a message. Every failure must be explained by a fault that the fleet injected. */
enum delivery_state {
    DELIVERY_PENDING,
    DELIVERY_CONFIRMED,
    DELIVERY_TOO_LARGE,   /* for a UDP sender or receiver */
    DELIVERY_QUEUE_FULL,  /* while the receiver was paused or draining its backlog */
    DELIVERY_OFFLINE,     /* while the receiver really was offline */
    DELIVERY_LINK_LOST,   /* the sender or the receiver lost its link first */
    DELIVERY_UNEXPLAINED, /* any other failure */
    DELIVERY_STATE_END,
};

struct message {
    uint64_t sent_ns;
    uint32_t from, to, latency_us;
    uint32_t received_generation; /* the receiver's generation; 0 if not received */
    uint16_t length;
    uint8_t state;
    bool in_backlog;
    bool undelivered; /* the sender was notified of definite non-delivery */
};

struct fleet fleet;
static struct message *messages;
static uint64_t max_sent, duplicate_count, corrupt_count, links_dropped, longest_stall_ns, longest_recovery_ns;
static bool closing;

static void exit_unless(bool condition, const char *text) {
    if (!condition)
        exit(cli_report_error("%s", text));
}

static void write_payload(uint32_t message_index, uint8_t *payload, size_t length) {
    store_be32(payload, message_index);
    prng_fill(&(struct prng){message_index}, payload + FLEET_MIN_PAYLOAD, length - FLEET_MIN_PAYLOAD);
}

static void handle_message(const struct fleet_member *member, uint32_t generation, const struct throng_event *event) {
    uint8_t expected[THRONG_MAX_PAYLOAD];
    uint32_t message_index = event->length >= FLEET_MIN_PAYLOAD ? load_be32(event->payload) : UINT32_MAX;
    if (message_index >= fleet.sent_count) {
        corrupt_count++;
        return;
    }
    struct message *message = &messages[message_index];
    write_payload(message_index, expected, message->length);
    corrupt_count += member != &fleet.members[message->to] ||
                     event->peer.name != fleet.members[message->from].address.name ||
                     event->length != message->length || memcmp(event->payload, expected, event->length) != 0;
    /* Only a duplicate within one generation counts: a new client does not have its predecessor's dedup cache. */
    duplicate_count += message->received_generation == generation;
    if (message->received_generation == 0)
        message->latency_us = (uint32_t)((clock_monotonic_ns() - message->sent_ns) / 1000);
    message->received_generation = generation;
}

/* Returns whether `member` is offline, or its link has changed since message `message_index` was sent. */
static bool was_offline_since(const struct fleet_member *member, uint32_t message_index) {
    return !member->online || member->link_changed_at_message > message_index;
}

static enum delivery_state classify_delivery(uint32_t message_index, const struct throng_event *event) {
    const struct message *message = &messages[message_index];
    const struct fleet_member *from = &fleet.members[message->from], *to = &fleet.members[message->to];
    if (event->type == THRONG_EVENT_DELIVERED)
        return DELIVERY_CONFIRMED;
    if (event->status == THRONG_ERR_TOO_LARGE) {
        bool oversize = message->length > FLEET_SAFE_UDP_PAYLOAD &&
                        (from->transport == TRANSPORT_UDP || to->transport == TRANSPORT_UDP);
        return oversize && event->type == THRONG_EVENT_UNDELIVERED ? DELIVERY_TOO_LARGE : DELIVERY_UNEXPLAINED;
    }
    if (event->status == THRONG_ERR_OFFLINE)
        return was_offline_since(to, message_index) ? DELIVERY_OFFLINE : DELIVERY_UNEXPLAINED;
    if (strcmp(event->reason, "queue_full") == 0)
        return to->backlog > 0 || to->backlog_cleared_at_message > message_index ? DELIVERY_QUEUE_FULL
                                                                                 : DELIVERY_UNEXPLAINED;
    return was_offline_since(from, message_index) || was_offline_since(to, message_index) ? DELIVERY_LINK_LOST
                                                                                          : DELIVERY_UNEXPLAINED;
}

/* Updates the longest stall, which is the wait for a delivery event while both ends are online and reading. If either
 * end has reconnected since `message` was sent, the message or its acknowledgement may have been lost, so the wait
 * counts as recovery instead. */
static void record_stall(const struct message *message) {
    const struct fleet_member *from = &fleet.members[message->from], *to = &fleet.members[message->to];
    if (!from->online || !to->online || from->paused_until_ms != 0 || to->paused_until_ms != 0)
        return;
    uint64_t reading_ns = MAX(from->reading_since_ns, to->reading_since_ns);
    uint64_t stall_ns = clock_monotonic_ns() - MAX(message->sent_ns, reading_ns);
    bool has_new_link = MAX(from->online_ns, to->online_ns) > message->sent_ns;
    uint64_t *longest_ns = has_new_link ? &longest_recovery_ns : &longest_stall_ns;
    *longest_ns = MAX(*longest_ns, stall_ns);
}

static void handle_delivery_event(const struct throng_event *event) {
    static bool logged_unexplained;
    if (event->tag == 0) {
        fleet.notice_count++;
        return;
    }
    uint32_t message_index = (uint32_t)(event->tag - 1);
    struct message *message = &messages[message_index];
    duplicate_count += message->state != DELIVERY_PENDING;
    fleet.pending_count -= message->state == DELIVERY_PENDING;
    message->state = (uint8_t)classify_delivery(message_index, event);
    message->undelivered = event->type == THRONG_EVENT_UNDELIVERED;
    record_stall(message);
    if (message->in_backlog) {
        fleet.members[message->to].backlog--;
        fleet.members[message->to].backlog_cleared_at_message = fleet.sent_count;
    }
    if (message->state == DELIVERY_UNEXPLAINED && !logged_unexplained) {
        logged_unexplained = true;
        cli_print_message("the first unexplained failure: %u bytes from c%" PRIu32 " to c%" PRIu32 " were %s: %s",
                          message->length, message->from, message->to,
                          message->undelivered ? "undelivered" : "unconfirmed", event->text);
    }
}

static void set_online(struct fleet_member *member, bool online) {
    fleet.online_count += (uint32_t)online - member->online;
    member->online = online;
    member->connect_count += online;
    member->link_changed_at_message = fleet.sent_count;
    if (online)
        member->online_ns = member->reading_since_ns = clock_monotonic_ns();
}

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    struct fleet_member *member = user;
    bool is_current = client == member->client;
    switch (event->type) {
    case THRONG_EVENT_CONNECTED:
    case THRONG_EVENT_PORTS_OPENED:
        if (is_current && (event->type == THRONG_EVENT_PORTS_OPENED) == (member->transport == TRANSPORT_GATEWAY))
            set_online(member, true);
        break;
    case THRONG_EVENT_DISCONNECTED:
        if (is_current && member->online) {
            links_dropped++;
            set_online(member, false);
        } else if (!is_current) {
            throng_close(client);
        }
        break;
    case THRONG_EVENT_PORT_CLOSED:
        exit_unless(!is_current, event->text);
        throng_close(client);
        break;
    case THRONG_EVENT_CLOSED:
        exit_unless(!is_current || closing, event->text);
        member->link_changed_at_message = fleet.sent_count;
        throng_free(client);
        break;
    case THRONG_EVENT_MESSAGE:
        handle_message(member, member->generation - !is_current, event);
        break;
    case THRONG_EVENT_DELIVERED:
    case THRONG_EVENT_UNDELIVERED:
    case THRONG_EVENT_UNCONFIRMED:
        handle_delivery_event(event);
        break;
    default:
        break;
    }
}

void fleet_load(const char *directory, uint32_t size, uint64_t max_messages) {
    fleet = (struct fleet){.members = calloc(size, sizeof *fleet.members), .size = size, .prng = {1}};
    max_sent = MIN(max_messages, UINT32_MAX);
    messages = malloc(max_sent * sizeof *messages);
    exit_unless(fleet.members != NULL && messages != NULL, "out of memory; lower --clients, --rate or --duration");
    memset(messages, 1,
           max_sent * sizeof *messages); /* fault the pages in now, so that later use does not look like a leak */
    for (uint32_t i = 0; i < size; i++) {
        char path[4096];
        struct throng_error error;
        snprintf(path, sizeof path, "%s/c%" PRIu32 ".profile", directory, i);
        exit_unless(throng_profile_load(path, NULL, &fleet.members[i].profile, &error) == THRONG_OK, error.text);
    }
}

void fleet_start_client(struct fleet_member *member, bool evict) {
    struct throng_error error = {"cannot start a client; raise ulimit -Hn, or lower --clients"};
    if (member->client != NULL) {
        throng_pause(member->client, false);
        set_online(member, false);
        if (!evict)
            throng_close(member->client);
    }
    member->generation++;
    exit_unless(throng_new(uv_default_loop(), member->profile, on_event, member, &member->client) == THRONG_OK,
                error.text);
    struct throng *client = member->client;
    throng_set(client, THRONG_OPTION_PORT, 0);
    throng_set(client, THRONG_OPTION_UDP, member->transport == TRANSPORT_UDP);
    throng_set(client, THRONG_OPTION_GATEWAY, member->transport == TRANSPORT_GATEWAY);
    throng_set(client, THRONG_OPTION_TIMEOUT_MS, 30000);
    exit_unless((member->suite == NULL || throng_set_suite(client, member->suite, &error) == THRONG_OK) &&
                    throng_address_parse(client, throng_name(client), &member->address, &error) == THRONG_OK &&
                    throng_start(client) == THRONG_OK &&
                    (member->transport != TRANSPORT_GATEWAY || throng_open_ports(client, 0, 1) == THRONG_OK),
                error.text);
}

void fleet_pause(struct fleet_member *member, uint64_t until_ms) {
    if (member->paused_until_ms != 0 && until_ms == 0)
        member->reading_since_ns = clock_monotonic_ns();
    member->paused_until_ms = until_ms;
    throng_pause(member->client, until_ms != 0);
}

void fleet_send(struct fleet_member *from, struct fleet_member *to, size_t length) {
    uint8_t payload[THRONG_MAX_PAYLOAD];
    write_payload(fleet.sent_count, payload, length);
    if (fleet.sent_count == max_sent ||
        throng_send_from(from->client, 0, to->address, payload, length, 0, fleet.sent_count + UINT64_C(1)) != THRONG_OK)
        return;
    messages[fleet.sent_count++] = (struct message){.sent_ns = clock_monotonic_ns(),
                                                    .from = (uint32_t)(from - fleet.members),
                                                    .to = (uint32_t)(to - fleet.members),
                                                    .length = (uint16_t)length,
                                                    .in_backlog = to->paused_until_ms != 0};
    to->backlog += to->paused_until_ms != 0;
    fleet.pending_count++;
}

void fleet_close(void) {
    closing = true;
    for (uint32_t i = 0; i < fleet.size; i++) {
        throng_pause(fleet.members[i].client, false);
        throng_close(fleet.members[i].client);
    }
}

static int compare_uint32(const void *left, const void *right) {
    return (*(const uint32_t *)left > *(const uint32_t *)right) - (*(const uint32_t *)left < *(const uint32_t *)right);
}

void fleet_print_totals(void) {
    static const char *const names[DELIVERY_STATE_END] = {"unanswered", "delivered", "too_large",  "queue_full",
                                                          "offline",    "cut_off",   "unexplained"};
    uint32_t state_counts[DELIVERY_STATE_END] = {0}, lost = 0, latency_count = 0;
    uint32_t *latencies = calloc(fleet.sent_count + (size_t)1, sizeof *latencies);
    exit_unless(latencies != NULL, "out of memory");
    for (uint32_t i = 0; i < fleet.sent_count; i++) {
        const struct message *message = &messages[i];
        bool arrived = message->received_generation != 0;
        if (arrived && i >= fleet.first_timed_message)
            latencies[latency_count++] = message->latency_us;
        state_counts[message->state]++;
        corrupt_count += arrived && message->undelivered;
        lost += !arrived && message->state == DELIVERY_CONFIRMED;
    }
    qsort(latencies, latency_count, sizeof *latencies, compare_uint32);
    for (size_t state = 0; state < DELIVERY_STATE_END; state++)
        printf("\"%s\": %" PRIu32 ", ", names[state], state_counts[state]);
    printf("\"longest_recovery_ms\": %" PRIu64 ", ", longest_recovery_ns / 1000000);
    printf("\"sent\": %" PRIu32 ", \"lost\": %" PRIu32 ", \"repeated\": %" PRIu64 ", \"corrupt\": %" PRIu64
           ", \"links_dropped\": %" PRIu64 ", \"longest_stall_ms\": %" PRIu64 ", \"timed\": %" PRIu32
           ", \"p99_us\": %" PRIu32,
           fleet.sent_count, lost, duplicate_count, corrupt_count, links_dropped, longest_stall_ns / 1000000,
           latency_count, latencies[(size_t)latency_count * 99 / 100]);
    for (uint32_t i = 0; i < fleet.size; i++)
        throng_profile_free(fleet.members[i].profile);
    free(latencies);
    free(messages);
    free(fleet.members);
}

/* Tests the library's guarantees for durable messages: KEPT only if a consumer will receive the message, UNDELIVERED
 * only if none ever does, a stable number on redelivery, and numbers in sending order. THRONG_SEEDS sets the number of
 * seeds. */
#include <stdlib.h>

#include "common/testing.h"
#include "tests/simulation/hosts.h"
#include "tests/simulation/simulator.h"

/* Even hosts use TCP and odd ones UDP, except that both gateways use TCP. */
enum { GATEWAY_CONSUMER = 2, CONSUMER_COUNT = 3, GATEWAY_SENDER = 5, USED_HOST_COUNT = 6 };
enum { PORTS = 4, MESSAGES = 400, STEP_MS = 25, TIMEOUT_MS = 3600000, PENDING = -1 };

static struct sent_message {
    size_t from, to;
    uint32_t port;
    int result;
    uint64_t number;
    unsigned ack_count;
} messages[MESSAGES];

static size_t sent_count, result_count, refused_count, nack_count;

static size_t random_below(size_t bound) {
    return prng_next_below(&sim.random, bound);
}

static void handle_mail(struct throng *client, size_t consumer_index, const struct throng_event *event) {
    struct sent_message *message = &messages[load_be32(event->payload)];
    assert_int_equal(message->to, consumer_index);
    assert_int_equal(message->port, event->port);
    assert_string_equal(event->sender, hosts[message->from].profile.profile.credential.name);
    assert_true(event->number != 0 && (message->number == 0 || message->number == event->number));
    message->number = event->number;
    if (random_below(10) > 0) {
        message->ack_count++;
        return;
    }
    nack_count++;
    assert_int_equal(throng_decline(client, event->port, event->peer, event->id), THRONG_OK);
}

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    if (event->type == THRONG_EVENT_MESSAGE) {
        handle_mail(client, (size_t)((struct host *)user - hosts), event);
    } else if (event->type == THRONG_EVENT_KEPT || event->type == THRONG_EVENT_UNDELIVERED ||
               event->type == THRONG_EVENT_UNCONFIRMED) {
        assert_int_equal(messages[event->tag].result, PENDING);
        messages[event->tag].result = (int)event->type;
        refused_count += strcmp(event->reason, "mailbox_full") == 0;
        result_count++;
    }
}

static void restart_host(size_t host_index) {
    bool gateway = host_index == GATEWAY_CONSUMER || host_index == GATEWAY_SENDER;
    host_kill(&hosts[host_index]);
    hosts[host_index].link = (struct host_link){(unsigned)random_below(100), 100000};
    host_create_client(&hosts[host_index], on_event);
    struct throng *client = hosts[host_index].client;
    throng_set(client, gateway ? THRONG_OPTION_GATEWAY : THRONG_OPTION_PORT, gateway);
    throng_set(client, THRONG_OPTION_UDP, !gateway && host_index % 2 == 1);
    throng_set(client, THRONG_OPTION_TIMEOUT_MS, TIMEOUT_MS);
    if (gateway)
        assert_int_equal(throng_open_ports(client, 1, PORTS), THRONG_OK);
    if (host_index == GATEWAY_CONSUMER)
        assert_int_equal(throng_read_mail(client, 1, PORTS, 8, 0), THRONG_OK);
    else if (host_index < CONSUMER_COUNT)
        assert_int_equal(throng_set(client, THRONG_OPTION_READ_MAIL, 8), THRONG_OK);
    assert_int_equal(throng_start(client), THRONG_OK);
}

static void send_random_message(void) {
    uint8_t payload[500] = {0};
    struct sent_message *message = &messages[sent_count];
    *message = (struct sent_message){CONSUMER_COUNT + random_below(USED_HOST_COUNT - CONSUMER_COUNT),
                                     random_below(CONSUMER_COUNT), .result = PENDING};
    message->port = message->to == GATEWAY_CONSUMER ? 1 + (uint32_t)random_below(PORTS) : 0;
    struct throng_address to = {name_hash(NAME_DEFAULT_GROUP, hosts[message->to].profile.profile.credential.name),
                                message->port};
    store_be32(payload, (uint32_t)sent_count);
    assert_int_equal(throng_send_from(hosts[message->from].client, 1, to, payload, 4 + random_below(sizeof payload - 4),
                                      THRONG_SEND_KEEP, sent_count),
                     THRONG_OK);
    sent_count++;
}

static uint64_t get_stored_message_count(void) {
    struct store_stats stats;
    store_get_stats(sim.store, &stats);
    return stats.mail.messages;
}

static void assert_guarantees(void) {
    uint64_t last_numbers[USED_HOST_COUNT][CONSUMER_COUNT][PORTS + 1] = {0};
    for (const struct sent_message *message = messages; message < messages + MESSAGES; message++) {
        assert_true(message->result != THRONG_EVENT_KEPT || message->ack_count > 0);
        assert_true(message->result != THRONG_EVENT_UNDELIVERED || message->number == 0);
        if (message->number == 0)
            continue;
        assert_true(message->number > last_numbers[message->from][message->to][message->port]);
        last_numbers[message->from][message->to][message->port] = message->number;
    }
}

static void run_scenario(uint64_t seed) {
    sim_open(seed, (const char *const[]){"store.enabled", "on", "mail.inbox_messages", "30", "keys.block_limit", "4096",
                                         "relay.keepalive", "2s", NULL});
    sim.on_event = NULL;
    hosts_open();
    sim.impairments = (struct impairments){.loss_percent = 10, .max_delay_ms = 60};
    sent_count = result_count = 0;
    for (size_t i = 0; i < USED_HOST_COUNT; i++)
        restart_host(i);
    for (uint64_t start_ms = sim.now_ms; result_count < MESSAGES || get_stored_message_count() > 0;
         hosts_run_iteration(STEP_MS)) {
        assert_true(sim.now_ms - start_ms < TIMEOUT_MS);
        size_t action = sent_count < MESSAGES ? random_below(400) : SIZE_MAX;
        if (action == 0)
            hosts_crash_relay();
        else if (action < 4)
            host_break_link(&hosts[random_below(USED_HOST_COUNT)]);
        else if (action < 6)
            restart_host(random_below(CONSUMER_COUNT));
        else if (action < 200)
            send_random_message();
    }
    assert_guarantees();
    hosts_close();
    sim_close();
}

static void durable_guarantees_hold_under_loss_crashes_and_full_mailboxes(void **state) {
    (void)state;
    const char *seed_count_text = getenv("THRONG_SEEDS");
    for (uint64_t seed = 1; seed <= (seed_count_text != NULL ? strtoull(seed_count_text, NULL, 10) : 4); seed++)
        run_scenario(seed);
    assert_true(refused_count > 0 && nack_count > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(durable_guarantees_hold_under_loss_crashes_and_full_mailboxes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Tests the library's delivery guarantees: DELIVERED only if the message was accepted, UNDELIVERED only if it never is,
 * and no duplicate at a receiver that has not restarted. THRONG_SEEDS sets the number of seeds. */
#include <stdlib.h>

#include "common/testing.h"
#include "tests/simulation/hosts.h"
#include "tests/simulation/simulator.h"

enum {
    RECEIVERS = 4,
    GATEWAY = HOST_COUNT - 1,
    GATEWAY_PORTS = 250,
    MAX_MESSAGES = 20000,
    STEP_MS = 25,
    TIMEOUT_MS = 20000,
    PENDING = -1,
};

struct sent_message {
    size_t from, to, length;
    unsigned sender_run;
    unsigned dispatch_count, decline_count, accept_count;
    unsigned held_by_run;      /* the receiver's run that received it and has not declined it */
    int result;                /* an event type, or PENDING */
    struct throng_event event; /* the last event that dispatched it */
    uint64_t response_due_ms;  /* when a receiver with manual acks will respond; 0 if it will not */
};

static struct application {
    unsigned run, decline_percent, max_processing_ms;
    bool udp, wants_sender_names, connected;
    uint64_t resume_ms;
} applications[HOST_COUNT];

static struct sent_message messages[MAX_MESSAGES];
static size_t message_count, first_pending_index;
static uint64_t seed, result_counts[THRONG_EVENT_UNCONFIRMED + 1];

#define ASSERT_GUARANTEE(condition, message)                                                                           \
    if (!(condition))                                                                                                  \
    fail_msg("seed %llu, message %td: expected %s", (unsigned long long)seed, (message) - messages, #condition)

static unsigned random_below(unsigned bound) {
    return (unsigned)prng_next_below(&sim.random, bound);
}

static void ack_or_decline(struct sent_message *message) {
    struct throng *client = hosts[message->to].client;
    const struct throng_event *event = &message->event;
    message->response_due_ms = 0;
    if (random_below(100) < applications[message->to].decline_percent) {
        message->decline_count++;
        message->held_by_run = 0;
        assert_int_equal(throng_decline(client, event->port, event->peer, event->id), THRONG_OK);
        return;
    }
    message->accept_count++;
    if (applications[message->to].max_processing_ms > 0)
        assert_int_equal(throng_ack(client, event->port, event->peer, event->id), THRONG_OK);
}

static void handle_message(size_t receiver, const struct throng_event *event) {
    const struct application *application = &applications[receiver];
    size_t message_index = load_be32(event->payload);
    assert_true(message_index < message_count);
    struct sent_message *message = &messages[message_index];
    ASSERT_GUARANTEE(message->to == receiver && message->length == event->length, message);
    ASSERT_GUARANTEE(message->held_by_run != application->run, message);
    ASSERT_GUARANTEE(message->result != THRONG_EVENT_UNDELIVERED, message);
    ASSERT_GUARANTEE(strcmp(event->sender, application->wants_sender_names
                                               ? hosts[message->from].profile.profile.credential.name
                                               : "") == 0,
                     message);
    message->dispatch_count++;
    message->held_by_run = application->run;
    message->event = *event;
    first_pending_index = MIN(first_pending_index, message_index);
    if (application->max_processing_ms == 0)
        ack_or_decline(message);
    else
        message->response_due_ms = sim.now_ms + random_below(application->max_processing_ms);
}

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)client;
    size_t host_index = (size_t)((struct host *)user - hosts);
    applications[host_index].connected |= event->type == THRONG_EVENT_CONNECTED;
    if (event->type == THRONG_EVENT_MESSAGE)
        handle_message(host_index, event);
    if (event->type < THRONG_EVENT_DELIVERED || event->type > THRONG_EVENT_UNCONFIRMED)
        return;
    struct sent_message *message = &messages[event->tag];
    ASSERT_GUARANTEE(message->result == PENDING, message);
    ASSERT_GUARANTEE(event->type != THRONG_EVENT_DELIVERED || message->accept_count > 0, message);
    ASSERT_GUARANTEE(event->type != THRONG_EVENT_UNDELIVERED || message->dispatch_count == message->decline_count,
                     message);
    ASSERT_GUARANTEE(event->type != THRONG_EVENT_UNCONFIRMED || event->status != THRONG_ERR_TOO_LARGE, message);
    message->result = (int)event->type;
    result_counts[event->type]++;
}

/* Starts or restarts a host's client. The port is fixed, so each run has the same address. */
static void restart_host(size_t host_index) {
    struct application *application = &applications[host_index];
    host_kill(&hosts[host_index]);
    host_create_client(&hosts[host_index], on_event);
    struct throng *client = hosts[host_index].client;
    application->run++;
    application->resume_ms = 0;
    application->connected = false;
    throng_set(client, host_index == GATEWAY ? THRONG_OPTION_GATEWAY : THRONG_OPTION_PORT, host_index == GATEWAY);
    throng_set(client, THRONG_OPTION_UDP, application->udp);
    throng_set(client, THRONG_OPTION_SENDER_NAMES, application->wants_sender_names);
    throng_set(client, THRONG_OPTION_MANUAL_ACK, application->max_processing_ms > 0);
    throng_set(client, THRONG_OPTION_TIMEOUT_MS, TIMEOUT_MS);
    assert_true(host_index != GATEWAY || throng_open_ports(client, 0, GATEWAY_PORTS) == THRONG_OK);
    assert_int_equal(throng_start(client), THRONG_OK);
}

static void send_message(size_t from, size_t to, size_t length, unsigned flags) {
    static uint8_t payload[THRONG_MAX_PAYLOAD];
    struct throng_address address = {name_hash(NAME_DEFAULT_GROUP, hosts[to].profile.profile.credential.name), 0};
    assert_true(message_count < MAX_MESSAGES);
    store_be32(payload, (uint32_t)message_count);
    if (throng_send_from(hosts[from].client, random_below(GATEWAY_PORTS), address, payload, length, flags,
                         message_count) == THRONG_OK)
        messages[message_count++] = (struct sent_message){
            .from = from, .to = to, .length = length, .sender_run = applications[from].run, .result = PENDING};
}

static void run_iteration(void) {
    hosts_run_iteration(STEP_MS);
    while (first_pending_index < message_count && messages[first_pending_index].response_due_ms == 0)
        first_pending_index++;
    for (struct sent_message *message = messages + first_pending_index; message < messages + message_count; message++) {
        if (message->held_by_run != applications[message->to].run)
            message->response_due_ms = 0;
        if (message->response_due_ms != 0 && sim.now_ms >= message->response_due_ms)
            ack_or_decline(message);
    }
    for (size_t i = 0; i < HOST_COUNT; i++) {
        if (applications[i].resume_ms != 0 && sim.now_ms >= applications[i].resume_ms) {
            applications[i].resume_ms = 0;
            throng_pause(hosts[i].client, false);
        }
    }
}

/* Waits until every message has a result, unless its sender was killed. Then runs for 5 more seconds, so that delayed
 * duplicates can arrive. */
static void wait_for_results(void) {
    uint64_t deadline_ms = sim.now_ms + 30 * 60 * 1000;
    for (const struct sent_message *message = messages; message < messages + message_count; message++) {
        while (message->result == PENDING && message->sender_run == applications[message->from].run) {
            ASSERT_GUARANTEE(sim.now_ms < deadline_ms, message);
            run_iteration();
        }
    }
    for (int i = 0; i < 5000 / STEP_MS; i++)
        run_iteration();
}

static void start_simulation(uint64_t new_seed, const char *const *settings) {
    sim_open(seed = new_seed, settings);
    hosts_open();
    memset(applications, 0, sizeof applications);
    message_count = first_pending_index = 0;
}

static void stop_simulation(void) {
    hosts_close();
    sim_close();
}

static void wait_for_connection(size_t host_index) {
    for (uint64_t deadline_ms = sim.now_ms + 60000; !applications[host_index].connected; run_iteration())
        assert_true(sim.now_ms < deadline_ms);
}

static void inject_fault(void) {
    size_t host_index = random_below(HOST_COUNT);
    unsigned kind = random_below(20);
    if (kind == 0) {
        hosts_crash_relay();
    } else if (kind < 8) {
        restart_host(host_index);
    } else if (kind < 15) {
        host_break_link(&hosts[host_index]);
    } else {
        applications[host_index].resume_ms = sim.now_ms + random_below(8000);
        throng_pause(hosts[host_index].client, true);
    }
}

static void delivery_results_are_accurate_under_loss_and_crashes(void **state) {
    (void)state;
    static const struct host_link links[] = {{0, 100000000}, {20, 1000000}, {300, 8000}, {300, 1250}, {1500, 100000}};
    const char *seed_count_text = getenv("THRONG_SEEDS");
    for (uint64_t i = 0; i < (seed_count_text != NULL ? strtoull(seed_count_text, NULL, 10) : 12); i++) {
        start_simulation(i, (const char *[]){"limits.queue", i % 2 ? "128K" : "16M", "keys.block_limit",
                                             i % 3 ? "1M" : "8192", "relay.keepalive", "5s", NULL});
        sim.impairments = (struct impairments){
            .loss_percent = random_below(20), .duplicate_percent = 5, .max_delay_ms = random_below(400)};
        for (size_t host_index = 0; host_index < HOST_COUNT; host_index++) {
            hosts[host_index].link = links[random_below(COUNT_OF(links))];
            applications[host_index] = (struct application){.udp = host_index != GATEWAY && random_below(2),
                                                            .decline_percent = random_below(2) * 10,
                                                            .max_processing_ms = random_below(2) * random_below(5000)};
            applications[host_index].wants_sender_names = !applications[host_index].udp && random_below(2);
            restart_host(host_index);
        }
        for (int step = 0; step < 30000 / STEP_MS; step++) {
            size_t from = random_below(3) == 0 ? GATEWAY : random_below(HOST_COUNT), to = random_below(RECEIVERS);
            for (unsigned remaining = random_below(50) == 0 ? random_below(60) : random_below(4) == 0; remaining > 0;
                 remaining--)
                send_message(from, to, 4 + random_below(random_below(40) == 0 ? 20000 : 200),
                             random_below(2) ? THRONG_SEND_RETRY : 0);
            if (random_below(60) == 0)
                inject_fault();
            run_iteration();
        }
        wait_for_results();
        stop_simulation();
    }
    print_message("%llu delivered, %llu undelivered, %llu unconfirmed\n",
                  (unsigned long long)result_counts[THRONG_EVENT_DELIVERED],
                  (unsigned long long)result_counts[THRONG_EVENT_UNDELIVERED],
                  (unsigned long long)result_counts[THRONG_EVENT_UNCONFIRMED]);
    assert_true(result_counts[THRONG_EVENT_DELIVERED] > 0 && result_counts[THRONG_EVENT_UNDELIVERED] > 0 &&
                result_counts[THRONG_EVENT_UNCONFIRMED] > 0);
}

static void assert_all_delivered_once(void) {
    wait_for_results();
    for (const struct sent_message *message = messages; message < messages + message_count; message++)
        ASSERT_GUARANTEE(message->result == THRONG_EVENT_DELIVERED && message->dispatch_count == 1, message);
}

static void slow_lossless_link_causes_few_retransmissions(void **state) {
    (void)state;
    static const struct {
        size_t count, length, from, slow;
        unsigned bytes_per_second;
        bool udp;
    } cases[] = {
        {50, 1000, 1, 0, 1250, false},       {10, 32768, 1, 0, 8000, false}, {60, 32768, 1, 1, 125000, false},
        {3, 32768, 1, 1, 1250, false},       {50, 1000, 1, 1, 1250, true},   {500, 100, GATEWAY, GATEWAY, 1250, false},
        {500, 100, GATEWAY, 0, 8000, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start_simulation(i, (const char *[]){NULL});
        struct host *slow = &hosts[cases[i].slow];
        slow->link = (struct host_link){300, cases[i].bytes_per_second};
        applications[cases[i].slow].udp = cases[i].udp;
        restart_host(0);
        restart_host(cases[i].from);
        wait_for_connection(0);
        wait_for_connection(cases[i].from);
        for (int step = 0; step < 15000 / STEP_MS; step++) /* for a gateway's grants */
            run_iteration();
        slow->bytes_up = slow->bytes_down = 0;
        for (size_t remaining = cases[i].count; remaining > 0; remaining--)
            send_message(cases[i].from, 0, cases[i].length, 0);
        assert_int_equal(message_count, cases[i].count);
        assert_all_delivered_once();
        assert_in_range(MAX(slow->bytes_up, slow->bytes_down), 0, cases[i].count * (cases[i].length + 48) * 13 / 10);
        stop_simulation();
    }
}

static void restarted_sender_reusing_ids_is_not_deduplicated(void **state) {
    (void)state;
    start_simulation(0, (const char *[]){NULL});
    restart_host(0);
    wait_for_connection(0);
    for (int run = 0; run < 2; run++) {
        restart_host(1);
        wait_for_connection(1);
        test_keys_seed(7);
        for (int i = 0; i < 3; i++)
            send_message(1, 0, 4, 0);
        assert_all_delivered_once();
    }
    assert_int_equal(messages[0].event.id, messages[3].event.id);
    stop_simulation();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(delivery_results_are_accurate_under_loss_and_crashes),
        cmocka_unit_test(slow_lossless_link_causes_few_retransmissions),
        cmocka_unit_test(restarted_sender_reusing_ids_is_not_deduplicated),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Tests publications between libthrong clients under slow links, packet loss and crashes. A durable subscriber receives
 * each under one number and in order, a live one receives each at most once, and all converge on the latest retained
 * values. THRONG_SEEDS sets the number of seeds. */
#include <stdlib.h>

#include "common/testing.h"
#include "tests/simulation/hosts.h"
#include "tests/simulation/simulator.h"

enum {
    DURABLE_SUBSCRIBERS = 2,
    GATEWAY = 5, /* the last of the live subscribers */
    FIRST_PUBLISHER = 6,
    PUBLISHERS = 3,
    APPLICATION_COUNT = FIRST_PUBLISHER + PUBLISHERS,
    GATEWAY_PORTS = 3,
    RETAINED_TOPICS = 12, /* for each publisher */
    MAX_PUBLICATIONS = 4000,
    STEP_MS = 25,
    PENDING = -1,
};

static struct publication {
    char topic[32];
    size_t from, slot; /* slot: index of the retained topic */
    uint64_t numbers[DURABLE_SUBSCRIBERS];
    unsigned flags, run;
    int result;
    bool dispatched[FIRST_PUBLISHER][GATEWAY_PORTS];
} publications[MAX_PUBLICATIONS];

static struct application {
    unsigned run, subscribed_count;
    bool udp;
    size_t last_ordinals[PUBLISHERS]; /* durable only: last publication received, counted from 1 */
    size_t retained_ordinals[GATEWAY_PORTS]
                            [PUBLISHERS * RETAINED_TOPICS]; /* last retained publication per topic, counted from 1 */
} applications[APPLICATION_COUNT];

static size_t publication_count, durable_copy_count, live_copy_count;
static uint64_t seed;

#define ASSERT_GUARANTEE(condition, publication)                                                                       \
    if (!(condition))                                                                                                  \
    fail_msg("seed %llu, publication %td: expected %s", (unsigned long long)seed, (publication) - publications,        \
             #condition)

static unsigned random_below(unsigned bound) {
    return (unsigned)prng_next_below(&sim.random, bound);
}

static bool is_matched_by_filters(const struct publication *publication) {
    return publication->topic[0] != 'x';
}

static void handle_durable_copy(size_t subscriber_index, struct publication *publication,
                                const struct throng_event *event) {
    size_t *last_ordinal = &applications[subscriber_index].last_ordinals[publication->from],
           ordinal = (size_t)(publication - publications) + 1;
    ASSERT_GUARANTEE(publication->flags != THRONG_PUBLISH_LIVE, publication);
    if (publication->numbers[subscriber_index] != 0) {
        ASSERT_GUARANTEE(publication->numbers[subscriber_index] == event->number, publication);
        return;
    }
    /* A killed publisher's in-flight publication may arrive after those of its next run. */
    ASSERT_GUARANTEE(ordinal > *last_ordinal || publication->run != publications[*last_ordinal - 1].run, publication);
    *last_ordinal = ordinal;
    publication->numbers[subscriber_index] = event->number;
    durable_copy_count++;
}

static void handle_copy(size_t host_index, const struct throng_event *event) {
    struct publication *publication = &publications[load_be32(event->payload)];
    size_t port = host_index == GATEWAY ? event->port : 0;
    ASSERT_GUARANTEE(is_matched_by_filters(publication) && strcmp(event->topic, publication->topic) == 0, publication);
    ASSERT_GUARANTEE(
        strcmp(event->sender, hosts[FIRST_PUBLISHER + publication->from].profile.profile.credential.name) == 0,
        publication);
    ASSERT_GUARANTEE(event->retained == (publication->flags == THRONG_PUBLISH_RETAIN), publication);
    ASSERT_GUARANTEE(publication->result != THRONG_EVENT_UNDELIVERED, publication);
    ASSERT_GUARANTEE(host_index < DURABLE_SUBSCRIBERS || event->retained || !publication->dispatched[host_index][port],
                     publication);
    publication->dispatched[host_index][port] = true;
    live_copy_count += host_index >= DURABLE_SUBSCRIBERS;
    if (host_index < DURABLE_SUBSCRIBERS)
        handle_durable_copy(host_index, publication, event);
    if (event->retained)
        applications[host_index].retained_ordinals[port][publication->slot] = (size_t)(publication - publications) + 1;
}

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)client;
    size_t host_index = (size_t)((struct host *)user - hosts);
    if (event->type == THRONG_EVENT_MESSAGE)
        handle_copy(host_index, event);
    if (event->type == THRONG_EVENT_SUBSCRIBED) {
        assert_int_equal(event->status, THRONG_OK);
        applications[host_index].subscribed_count++;
    }
    if (event->type != THRONG_EVENT_PUBLISHED && event->type != THRONG_EVENT_UNDELIVERED &&
        event->type != THRONG_EVENT_UNCONFIRMED)
        return;
    struct publication *publication = &publications[event->tag];
    ASSERT_GUARANTEE(publication->result == PENDING && event->refused == 0, publication);
    ASSERT_GUARANTEE(event->type == THRONG_EVENT_PUBLISHED || publication->flags == THRONG_PUBLISH_LIVE, publication);
    publication->result = (int)event->type;
}

/* The first two filters overlap. */
static void subscribe_to_filters(struct throng *client, uint32_t port, unsigned flags) {
    static const char *const filters[] = {"a/#", "a/+/1", "r/+/+"};
    for (size_t i = 0; i < COUNT_OF(filters); i++)
        assert_int_equal(throng_subscribe(client, port, filters[i], flags, 0), THRONG_OK);
}

static void restart_host(size_t host_index) {
    struct application *application = &applications[host_index];
    host_kill(&hosts[host_index]);
    host_create_client(&hosts[host_index], on_event);
    struct throng *client = hosts[host_index].client;
    application->run++;
    throng_set(client, host_index == GATEWAY ? THRONG_OPTION_GATEWAY : THRONG_OPTION_PORT, host_index == GATEWAY);
    throng_set(client, THRONG_OPTION_UDP, application->udp);
    throng_set(client, THRONG_OPTION_TIMEOUT_MS, 600000);
    if (host_index < DURABLE_SUBSCRIBERS) {
        assert_int_equal(throng_read_mail(client, 0, 0, 16, 0), THRONG_OK);
        subscribe_to_filters(client, 0, THRONG_SUBSCRIBE_KEEP);
    } else if (host_index <= GATEWAY) {
        memset(application->retained_ordinals, 0, sizeof application->retained_ordinals);
        assert_true(host_index != GATEWAY || throng_open_ports(client, 0, GATEWAY_PORTS) == THRONG_OK);
        for (uint32_t port = 0; port < (host_index == GATEWAY ? GATEWAY_PORTS : 1); port++)
            subscribe_to_filters(client, port, 0);
    }
    assert_int_equal(throng_start(client), THRONG_OK);
}

static void publish_random_message(size_t from) {
    static uint8_t payload[400];
    struct publication *publication = &publications[publication_count];
    assert_true(publication_count < MAX_PUBLICATIONS);
    *publication = (struct publication){.from = from,
                                        .slot = from * RETAINED_TOPICS + random_below(RETAINED_TOPICS),
                                        .flags = random_below(3),
                                        .run = applications[FIRST_PUBLISHER + from].run,
                                        .result = PENDING};
    char topic_prefix = (char)(publication->flags == THRONG_PUBLISH_RETAIN ? 'r' : random_below(5) == 0 ? 'x' : 'a');
    snprintf(publication->topic, sizeof publication->topic, "%c/%zu/%zu", topic_prefix, from, publication->slot);
    store_be32(payload, (uint32_t)publication_count);
    publication_count +=
        throng_publish(hosts[FIRST_PUBLISHER + from].client, 0, publication->topic, payload,
                       4 + random_below(sizeof payload - 4), 0, publication->flags, publication_count) == THRONG_OK;
}

static void inject_fault(void) {
    size_t host_index = random_below(APPLICATION_COUNT);
    unsigned kind = random_below(12);
    if (kind == 0)
        hosts_crash_relay();
    else if (kind < 6)
        restart_host(host_index);
    else
        host_break_link(&hosts[host_index]);
}

static bool is_settled(const struct publication *publication) {
    if (publication->result == PENDING)
        return publication->run != applications[FIRST_PUBLISHER + publication->from].run;
    bool must_be_stored = is_matched_by_filters(publication) && publication->flags != THRONG_PUBLISH_LIVE;
    return !must_be_stored || (publication->numbers[0] != 0 && publication->numbers[1] != 0);
}

/* Returns whether every live TCP subscriber has the same retained values as a durable subscriber, which sees them in
 * store order. UDP subscribers are excluded, because UDP may drop a live copy. */
static bool has_retained_converged(void) {
    for (size_t host_index = DURABLE_SUBSCRIBERS; host_index <= GATEWAY; host_index++)
        for (size_t port = 0; !applications[host_index].udp && port < (host_index == GATEWAY ? GATEWAY_PORTS : 1);
             port++)
            if (memcmp(applications[host_index].retained_ordinals[port], applications[0].retained_ordinals[0],
                       sizeof applications[0].retained_ordinals[0]) != 0)
                return false;
    return true;
}

static void run_scenario(void) {
    static const struct host_link links[] = {{0, 100000000}, {20, 1000000}, {300, 20000}, {1000, 100000}};
    memset(applications, 0, sizeof applications);
    publication_count = 0;
    sim.impairments = (struct impairments){
        .loss_percent = random_below(10), .duplicate_percent = 5, .max_delay_ms = random_below(100)};
    for (size_t host_index = 0; host_index < APPLICATION_COUNT; host_index++) {
        hosts[host_index].link = links[random_below(COUNT_OF(links))];
        applications[host_index].udp = host_index != GATEWAY && random_below(3) == 0;
        restart_host(host_index);
    }
    uint64_t deadline_ms = sim.now_ms + 30 * 60 * 1000;
    while (applications[0].subscribed_count < 3 || applications[1].subscribed_count < 3) {
        assert_true(sim.now_ms < deadline_ms);
        hosts_run_iteration(STEP_MS);
    }
    for (int step = 0; step < 20000 / STEP_MS; step++) {
        if (random_below(4) == 0)
            publish_random_message(random_below(PUBLISHERS));
        if (random_below(50) == 0)
            inject_fault();
        hosts_run_iteration(STEP_MS);
    }
    for (const struct publication *publication = publications; publication < publications + publication_count;
         publication++)
        for (; !is_settled(publication); hosts_run_iteration(STEP_MS))
            ASSERT_GUARANTEE(sim.now_ms < deadline_ms, publication);
    for (; !has_retained_converged(); hosts_run_iteration(STEP_MS))
        if (sim.now_ms >= deadline_ms)
            fail_msg("seed %llu: a live subscriber does not have the latest retained values", (unsigned long long)seed);
}

static void subscription_guarantees_hold_under_loss_and_crashes(void **state) {
    (void)state;
    const char *seed_count_text = getenv("THRONG_SEEDS");
    for (seed = 0; seed < (seed_count_text != NULL ? strtoull(seed_count_text, NULL, 10) : 8); seed++) {
        sim_open(seed, (const char *[]){"store.enabled", "on", "keys.block_limit", seed % 2 ? "1M" : "8192",
                                        "relay.keepalive", "5s", NULL});
        hosts_open();
        run_scenario();
        hosts_close();
        sim_close();
    }
    print_message("%zu durable copies and %zu live copies\n", durable_copy_count, live_copy_count);
    assert_true(durable_copy_count > 0 && live_copy_count > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(subscription_guarantees_hold_under_loss_and_crashes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

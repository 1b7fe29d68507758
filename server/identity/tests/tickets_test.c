#include <sodium.h>

#include "common/prng.h"
#include "common/testing.h"
#include "proto/tests/test_keys.h"
#include "server/identity/tickets.h"

#define DAY_US UINT64_C(86400000000)
#define NOON_US (20000 * DAY_US + DAY_US / 2)

static struct test_keys issuer;
static struct profile alice;

static void start_node(struct tickets *node, uint64_t now_us) {
    tickets_init(node);
    tickets_set_enabled(node, true, NULL, now_us);
}

static struct ticket issue_ticket(struct tickets *node, uint64_t now_us) {
    struct ticket ticket;
    tickets_issue(node, &alice.signed_credential, issuer.relay_key.public, now_us, &ticket);
    return ticket;
}

static bool can_open_ticket(struct tickets *node, const struct ticket *ticket, uint64_t now_us) {
    struct ticket_content content;
    struct credential credential;
    if (!tickets_open(node, ticket->bytes, ticket->length, now_us, &content, &credential))
        return false;
    assert_memory_equal(content.secret, ticket->secret, KEY_BYTES);
    assert_memory_equal(content.authority, issuer.authority.public, TICKET_KEY_ID_BYTES);
    assert_memory_equal(content.relay_key, issuer.relay_key.public, TICKET_KEY_ID_BYTES);
    assert_string_equal(credential.name, "alice");
    return true;
}

/* Merges the keys of `from` into `to`, through their serialized form. Returns whether the keys of `to` changed. */
static bool send_keys(struct tickets *from, struct tickets *to, uint64_t now_us) {
    struct ticket_keys keys;
    uint8_t bytes[TICKET_KEYS_MAX_BYTES];
    uint32_t version = to->version;
    tickets_copy_keys(from, &keys);
    assert_true(ticket_keys_unpack(bytes, ticket_keys_pack(&keys, bytes), &keys));
    tickets_merge(to, &keys, now_us);
    return to->version != version;
}

static void modified_ticket_is_rejected_and_secrets_are_unique(void **state) {
    (void)state;
    struct tickets node, unrelated_node;
    start_node(&node, NOON_US);
    start_node(&unrelated_node, NOON_US);
    struct ticket ticket = issue_ticket(&node, NOON_US), second = issue_ticket(&node, NOON_US);
    assert_true(can_open_ticket(&node, &ticket, NOON_US));
    assert_false(can_open_ticket(&unrelated_node, &ticket, NOON_US));
    assert_memory_not_equal(ticket.secret, second.secret, KEY_BYTES);
    assert_in_range(ticket.length, 1, alice.signed_credential.length - 48);
    for (size_t bit = 0; bit < 8 * ticket.length; bit++) {
        struct ticket changed = ticket;
        changed.bytes[bit / 8] ^= 1 << bit % 8;
        assert_false(can_open_ticket(&node, &changed, NOON_US));
    }
    while (ticket.length-- > 0)
        assert_false(can_open_ticket(&node, &ticket, NOON_US));
}

static void ticket_expires_after_seven_days_and_its_key_is_erased(void **state) {
    (void)state;
    struct tickets node;
    uint64_t midnight_us = 20000 * DAY_US, end_us = midnight_us + 7 * DAY_US;
    start_node(&node, midnight_us);
    struct ticket ticket = issue_ticket(&node, midnight_us), next_day = issue_ticket(&node, midnight_us + DAY_US);
    tickets_merge(&node, NULL, end_us - 1);
    assert_true(can_open_ticket(&node, &ticket, end_us - 1));
    assert_false(can_open_ticket(&node, &ticket, end_us));
    tickets_merge(&node, NULL, end_us);
    assert_false(can_open_ticket(&node, &ticket, end_us - 1)); /* rejected even if the clock is set back */
    assert_true(can_open_ticket(&node, &next_day, end_us));
}

static void merged_nodes_accept_all_tickets_and_converge_on_one_chain(void **state) {
    (void)state;
    struct prng prng = {1};
    for (int round = 0; round < 20; round++) {
        struct tickets nodes[5];
        struct ticket tickets[COUNT_OF(nodes)];
        for (size_t i = 0; i < COUNT_OF(nodes); i++) {
            start_node(&nodes[i], NOON_US - prng_next_below(&prng, 3) * 1000000);
            tickets[i] = issue_ticket(&nodes[i], NOON_US);
        }
        for (int unchanged_count = 0, exchange_count = 0; unchanged_count < 300; exchange_count++) {
            bool changed = send_keys(&nodes[prng_next_below(&prng, 5)], &nodes[prng_next_below(&prng, 5)], NOON_US);
            unchanged_count = changed ? 0 : unchanged_count + 1;
            assert_true(exchange_count < 5000);
        }
        for (size_t i = 0; i < COUNT_OF(nodes); i++) {
            for (size_t j = 0; j < COUNT_OF(nodes); j++)
                assert_true(can_open_ticket(&nodes[i], &tickets[j], NOON_US));
            assert_memory_equal(&nodes[i].keys, &nodes[0].keys, sizeof nodes[0].keys);
        }
        tickets_merge(&nodes[0], NULL, NOON_US + 8 * DAY_US);
        assert_false(send_keys(&nodes[1], &nodes[0], NOON_US + 8 * DAY_US));
        assert_int_equal(nodes[0].keys.count, 1);
    }
}

static void rotation_supersedes_old_keys_despite_lagging_clock(void **state) {
    (void)state;
    struct tickets a, b;
    start_node(&a, NOON_US);
    start_node(&b, NOON_US);
    for (uint64_t now_us = NOON_US; now_us > NOON_US - 3; now_us--) {
        struct ticket old = issue_ticket(&b, now_us);
        struct ticket_keys keys;
        tickets_copy_keys(&a, &keys);
        ticket_keys_rotate(&keys, now_us);
        tickets_merge(&a, &keys, now_us);
        assert_false(send_keys(&b, &a, now_us));
        assert_true(send_keys(&a, &b, now_us));
        struct ticket fresh = issue_ticket(&b, now_us);
        assert_false(can_open_ticket(&a, &old, now_us) || can_open_ticket(&b, &old, now_us));
        assert_true(can_open_ticket(&a, &fresh, now_us));
        assert_int_equal(b.keys.count, 1);
    }
}

static void future_dated_keys_are_replaced(void **state) {
    (void)state;
    struct tickets node;
    start_node(&node, NOON_US);
    tickets_merge(&node, NULL, NOON_US + 400 * DAY_US);
    tickets_merge(&node, NULL, NOON_US);
    struct ticket ticket = issue_ticket(&node, NOON_US);
    assert_true(can_open_ticket(&node, &ticket, NOON_US));
    assert_false(can_open_ticket(&node, &ticket, NOON_US + 7 * DAY_US));
}

static void merge_converges_with_more_nodes_than_max_chains(void **state) {
    (void)state;
    struct tickets first, other;
    start_node(&first, NOON_US);
    struct ticket ticket = issue_ticket(&first, NOON_US);
    for (uint64_t i = 1; i < 2 * TICKET_MAX_CHAINS; i++) {
        start_node(&other, NOON_US + i * 1000000);
        send_keys(&other, &first, NOON_US);
        send_keys(&first, &other, NOON_US);
        assert_true(can_open_ticket(&other, &ticket, NOON_US));
        assert_false(send_keys(&other, &first, NOON_US));
    }
}

static void disabling_tickets_erases_keys(void **state) {
    (void)state;
    struct tickets node, other;
    start_node(&node, NOON_US);
    start_node(&other, NOON_US);
    struct ticket ticket = issue_ticket(&node, NOON_US);
    tickets_set_enabled(&node, false, NULL, NOON_US);
    assert_int_equal(issue_ticket(&node, NOON_US).length, 0);
    assert_false(send_keys(&other, &node, NOON_US));
    tickets_set_enabled(&node, true, NULL, NOON_US);
    assert_false(can_open_ticket(&node, &ticket, NOON_US));
}

static void stolen_keys_decrypt_for_two_days_and_forge_for_eight(void **) {
    struct tickets node, copy;
    start_node(&node, NOON_US);
    start_node(&copy, NOON_US);
    send_keys(&node, &copy, NOON_US);
    send_keys(&copy, &node, NOON_US);
    struct ticket issued[20];
    for (uint64_t day = 0; day < COUNT_OF(issued); day++) {
        uint64_t now_us = NOON_US + day * DAY_US;
        issued[day] = issue_ticket(&node, now_us); /* before the periodic advance, as just after midnight */
        tickets_merge(&node, nullptr, now_us);
        assert_in_range(node.keys.count, 1, TICKET_DAYS + 2);
        for (uint64_t earlier = 0; earlier <= day; earlier++)
            assert_int_equal(can_open_ticket(&node, &issued[earlier], now_us), day - earlier < TICKET_DAYS);
        assert_int_equal(can_open_ticket(&copy, &issued[day], now_us), day < 2);
        copy.keys.chains[0].last_day = UINT16_MAX;
        struct ticket forged = issue_ticket(&copy, now_us);
        assert_int_equal(can_open_ticket(&node, &forged, now_us), day <= TICKET_DAYS);
    }
}

static void concurrent_chain_generation_keeps_agreed_chain_tickets_valid(void **) {
    struct tickets nodes[12];
    struct ticket issued[15];
    for (size_t i = 0; i < COUNT_OF(nodes); i++)
        start_node(&nodes[i], NOON_US);
    for (uint64_t day = 0; day < COUNT_OF(issued); day++) {
        uint64_t now_us = NOON_US + day * DAY_US;
        for (size_t i = 0; i < COUNT_OF(nodes); i++)
            tickets_merge(&nodes[i], nullptr, now_us);
        struct ticket before_exchange = issue_ticket(&nodes[5], now_us);
        for (size_t i = 1; i < COUNT_OF(nodes); i++)
            send_keys(&nodes[i], &nodes[0], now_us);
        for (size_t i = 1; i < COUNT_OF(nodes); i++) {
            send_keys(&nodes[0], &nodes[i], now_us);
            assert_false(send_keys(&nodes[i], &nodes[0], now_us));
            assert_memory_equal(&nodes[i].keys, &nodes[0].keys, sizeof nodes[0].keys);
        }
        assert_true(can_open_ticket(&nodes[0], &before_exchange, now_us));
        issued[day] = issue_ticket(&nodes[day % COUNT_OF(nodes)], now_us);
        for (uint64_t age = 0; age <= day && age < TICKET_DAYS; age++)
            assert_true(can_open_ticket(&nodes[0], &issued[day - age], now_us));
    }
}

static void restarted_node_does_not_restore_expired_chain(void **) {
    for (int from_release_0_2 = 0; from_release_0_2 < 2; from_release_0_2++) {
        struct tickets stale, running;
        uint64_t later_us = NOON_US + 13 * DAY_US;
        start_node(&stale, NOON_US);
        start_node(&running, later_us);
        if (from_release_0_2)
            stale.keys.chains[0].last_day = 0;
        assert_false(send_keys(&stale, &running, later_us));
        send_keys(&running, &stale, later_us);
        assert_memory_equal(&stale.keys, &running.keys, sizeof stale.keys);
    }
}

static void release_0_2_chain_stops_sealing_but_tickets_stay_valid(void **) {
    struct tickets old, upgraded;
    start_node(&old, NOON_US - 6 * DAY_US);
    old.keys.chains[0].last_day = UINT16_MAX;
    struct ticket ticket = issue_ticket(&old, NOON_US);
    old.keys.chains[0].last_day = 0;
    tickets_init(&upgraded);
    tickets_set_enabled(&upgraded, true, &old.keys, NOON_US);
    struct ticket fresh = issue_ticket(&upgraded, NOON_US);
    assert_false(can_open_ticket(&old, &fresh, NOON_US));
    tickets_merge(&upgraded, nullptr, NOON_US + 6 * DAY_US);
    assert_true(can_open_ticket(&upgraded, &ticket, NOON_US + 6 * DAY_US));
}

static void clock_step_and_its_correction_keep_recent_tickets(void **) {
    struct tickets node;
    start_node(&node, NOON_US);
    struct ticket before = issue_ticket(&node, NOON_US), during = issue_ticket(&node, NOON_US + 4 * DAY_US);
    assert_true(can_open_ticket(&node, &during, NOON_US + 4 * DAY_US));
    tickets_merge(&node, nullptr, NOON_US);
    assert_true(can_open_ticket(&node, &before, NOON_US));
    assert_int_equal(node.keys.count, 1);
}

int main(void) {
    test_keys_seed(1);
    test_keys_init(&issuer);
    test_keys_enroll(&issuer, "alice", &alice);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(modified_ticket_is_rejected_and_secrets_are_unique),
        cmocka_unit_test(ticket_expires_after_seven_days_and_its_key_is_erased),
        cmocka_unit_test(merged_nodes_accept_all_tickets_and_converge_on_one_chain),
        cmocka_unit_test(rotation_supersedes_old_keys_despite_lagging_clock),
        cmocka_unit_test(future_dated_keys_are_replaced),
        cmocka_unit_test(merge_converges_with_more_nodes_than_max_chains),
        cmocka_unit_test(disabling_tickets_erases_keys),
        cmocka_unit_test(stolen_keys_decrypt_for_two_days_and_forge_for_eight),
        cmocka_unit_test(concurrent_chain_generation_keeps_agreed_chain_tickets_valid),
        cmocka_unit_test(restarted_node_does_not_restore_expired_chain),
        cmocka_unit_test(release_0_2_chain_stops_sealing_but_tickets_stay_valid),
        cmocka_unit_test(clock_step_and_its_correction_keep_recent_tickets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "proto/wire/flow.h"

#include "common/testing.h"

static void test_in_order_flow_accepts_only_next_sequence(void **state) {
    (void)state;
    struct flow flow = {0};
    assert_false(flow_accept_in_order(&flow, 1, 0));
    assert_false(flow_accept_in_order(&flow, UINT64_C(1) << 32, 0));
    assert_true(flow_accept_in_order(&flow, 0, 17));
    assert_false(flow_accept_in_order(&flow, 0, 17));
    assert_true(flow.next_sequence == 1 && flow.blocks_used == 4);
}

static void test_replay_window_covers_64_sequences(void **state) {
    (void)state;
    struct flow flow = {0};
    uint64_t window = 0;
    assert_true(flow_accept_in_window(&flow, &window, 100, 0));
    assert_false(flow_accept_in_window(&flow, &window, 36, 0));
    assert_true(flow_accept_in_window(&flow, &window, 37, 0));
    assert_false(flow_accept_in_window(&flow, &window, (UINT64_C(1) << 32) + 99, 0));
    assert_true(flow_accept_in_window(&flow, &window, UINT32_MAX - 1, 0));
    assert_false(flow_accept_in_window(&flow, &window, UINT32_MAX, 0));
    assert_false(flow_accept_in_window(&flow, &window, 0, 0));
}

static void test_replay_window_matches_model_under_loss_duplication_and_reordering(void **state) {
    (void)state;
    enum { SEQUENCES = 4096, SPREAD = 150 };
    for (uint64_t seed = 1; seed <= 100; seed++) {
        struct prng prng = {seed};
        struct flow flow = {0};
        bool seen[SEQUENCES + SPREAD] = {0};
        uint64_t window = 0, highest = 0, accepted_count = 0, spread = 1 + prng_next_below(&prng, SPREAD);
        for (uint64_t base_sequence = 0; base_sequence < SEQUENCES;
             base_sequence += prng_next_below(&prng, prng_next_below(&prng, 50) == 0 ? 130 : 2)) {
            uint64_t sequence = base_sequence + prng_next_below(&prng, spread);
            bool fresh = !seen[sequence] && sequence + FLOW_WINDOW > highest;
            assert_int_equal(flow_accept_in_window(&flow, &window, sequence, 16), fresh);
            seen[sequence] |= fresh;
            highest = sequence > highest ? sequence : highest;
            accepted_count += fresh;
        }
        assert_int_equal(flow.blocks_used, 3 * accepted_count);
    }
}

static void test_flow_needs_rekey_at_half_and_stops_at_limit(void **state) {
    (void)state;
    assert_false(flow_needs_rekey(&(struct flow){.blocks_used = 2047}, 4096));
    assert_true(flow_needs_rekey(&(struct flow){.blocks_used = 2048}, 4096));
    assert_true(flow_has_capacity(&(struct flow){.blocks_used = 4093}, 16, 4096));
    assert_false(flow_has_capacity(&(struct flow){.blocks_used = 4093}, 17, 4096));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_in_order_flow_accepts_only_next_sequence),
        cmocka_unit_test(test_replay_window_covers_64_sequences),
        cmocka_unit_test(test_replay_window_matches_model_under_loss_duplication_and_reordering),
        cmocka_unit_test(test_flow_needs_rekey_at_half_and_stops_at_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

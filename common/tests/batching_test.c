#include "common/batching.h"

#include "common/testing.h"

enum { US = 1000, WAIT_NS = 500 * US, WORK_NS = 100 * US };

/* Simulates one second of loop iterations, `interval_ns` apart, of `record_count` records each. Returns the pause after
 * the last iteration. */
static uint64_t simulate_constant_load(struct batching *batching, uint64_t *now_ns, uint64_t record_count,
                                       uint64_t interval_ns) {
    uint64_t pause_ns = 0;
    for (uint64_t iterations = 1000000000 / interval_ns; iterations > 0; iterations--) {
        *now_ns += interval_ns;
        pause_ns = batching_compute_pause_ns(batching, record_count, *now_ns - WORK_NS, *now_ns, WAIT_NS);
    }
    return pause_ns;
}

static void test_loop_pauses_only_at_high_record_rate(void **state) {
    (void)state;
    struct batching batching = {0};
    uint64_t now_ns = 0;
    assert_int_equal(simulate_constant_load(&batching, &now_ns, 124, WAIT_NS), 0);
    assert_int_equal(simulate_constant_load(&batching, &now_ns, 125, WAIT_NS), WAIT_NS - WORK_NS);
    assert_int_equal(simulate_constant_load(&batching, &now_ns, 50, WAIT_NS), 0); /* pausing is not self-sustaining */
}

static void test_busy_loop_skips_pause_after_single_record_or_long_iteration(void **state) {
    (void)state;
    struct batching batching = {0};
    uint64_t now_ns = 0;
    assert_true(simulate_constant_load(&batching, &now_ns, 1000, WAIT_NS) > 0);
    assert_int_equal(batching_compute_pause_ns(&batching, 1, now_ns, now_ns, WAIT_NS), 0);
    assert_int_equal(batching_compute_pause_ns(&batching, 1000, now_ns - WAIT_NS - 1, now_ns, WAIT_NS), 0);
    assert_int_equal(batching_compute_pause_ns(&batching, 1000, now_ns, now_ns, 0), 0);
    assert_int_equal(batching_compute_pause_ns(&batching, 1000, now_ns, now_ns, WAIT_NS), WAIT_NS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_loop_pauses_only_at_high_record_rate),
        cmocka_unit_test(test_busy_loop_skips_pause_after_single_record_or_long_iteration),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

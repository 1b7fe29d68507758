#include "proto/endpoint/round_trip.h"

#include "common/prng.h"
#include "common/testing.h"

static void test_timeout_stays_between_stable_rtt_and_twice_rtt(void **state) {
    (void)state;
    struct prng prng = {1};
    for (uint32_t typical_ms = 300; typical_ms < 20000; typical_ms *= 2) {
        struct round_trip estimator = {0};
        for (int i = 0; i < 200; i++) {
            uint64_t sample = typical_ms + prng_next(&prng) % (typical_ms / 4);
            assert_true(i == 0 || round_trip_get_timeout(&estimator, UINT32_MAX) > sample);
            round_trip_record_response(&estimator, sample, sample);
        }
        assert_true(round_trip_get_timeout(&estimator, UINT32_MAX) < 2 * typical_ms);
    }
}

static void test_backoff_doubles_timeout_up_to_cap(void **state) {
    (void)state;
    struct round_trip estimator = {0};
    assert_int_equal(round_trip_get_timeout(&estimator, 80000), 1000);
    round_trip_back_off(&estimator);
    assert_int_equal(round_trip_get_timeout(&estimator, 80000), 2000);
    for (int i = 0; i < 1000; i++)
        round_trip_back_off(&estimator);
    assert_int_equal(round_trip_get_timeout(&estimator, 80000), 10000);
    assert_int_equal(round_trip_get_timeout(&estimator, UINT32_MAX), ROUND_TRIP_MAX_MS);
    assert_int_equal(round_trip_get_timeout(&estimator, 1), 1000);
}

static void test_response_to_retransmission_never_lowers_rtt_estimate(void **state) {
    (void)state;
    struct round_trip estimator = {0};
    round_trip_record_response(&estimator, 3000, 10);
    assert_int_equal(estimator.smoothed_ms, 3000);
    round_trip_record_response(&estimator, 9000, 10);
    assert_int_equal(estimator.smoothed_ms, 3000);
    round_trip_record_response(&estimator, 20000, 11000);
    assert_int_equal(estimator.smoothed_ms, 4000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_timeout_stays_between_stable_rtt_and_twice_rtt),
        cmocka_unit_test(test_backoff_doubles_timeout_up_to_cap),
        cmocka_unit_test(test_response_to_retransmission_never_lowers_rtt_estimate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "client/lib/reliability/dedup_cache.h"

#include "common/prng.h"
#include "common/testing.h"

static struct dedup_cache cache;

static int set_up_cache(void **state) {
    (void)state;
    dedup_cache_init(&cache);
    return 0;
}

static int tear_down_cache(void **state) {
    (void)state;
    dedup_cache_clear(&cache);
    return 0;
}

static enum delivery_state record_arrival(struct message_id message, bool first_copy, size_t capacity) {
    enum delivery_state previous_state;
    assert_true(dedup_cache_record_arrival(&cache, message, first_copy, capacity, &previous_state));
    return previous_state;
}

static struct message_id make_message_id(uint64_t name, uint32_t port, uint32_t id) {
    return (struct message_id){{name, port}, 0, id};
}

static void random_duplicates_and_acks_match_reference_model(void **state) {
    (void)state;
    enum { IDS = 3000, WINDOW = 512 };
    for (uint64_t seed = 0; seed < 200; seed++) {
        struct prng rng = {seed};
        enum delivery_state expected_states[IDS] = {DELIVERY_UNSEEN};
        bool first_copy_arrived[IDS] = {false};
        uint32_t base = seed % 2 ? UINT32_MAX - 1000 : (uint32_t)prng_next(&rng);
        uint64_t disorder_percent = seed % 4 == 0 ? 0 : prng_next_below(&rng, 100);
        for (uint32_t newest = 0; newest < IDS; newest++) {
            for (int step = 0; step < 2; step++) {
                bool is_reordered = prng_next_below(&rng, 1000) < disorder_percent * disorder_percent / 10;
                uint32_t index =
                    newest - (is_reordered ? (uint32_t)prng_next_below(&rng, MIN(newest + 1, (uint32_t)WINDOW)) : 0);
                bool first_copy = !first_copy_arrived[index] && prng_next_below(&rng, 100) >= disorder_percent;
                first_copy_arrived[index] |= first_copy;
                assert_int_equal(record_arrival(make_message_id(seed, 1, base + index), first_copy, SIZE_MAX),
                                 expected_states[index]);
                expected_states[index] =
                    expected_states[index] == DELIVERY_UNSEEN ? DELIVERY_DISPATCHED : expected_states[index];
                enum delivery_state disposition = prng_next_below(&rng, 10) == 0 ? DELIVERY_UNSEEN : DELIVERY_ACKED;
                if (prng_next_below(&rng, 100) < disorder_percent)
                    continue;
                assert_int_equal(dedup_cache_set_state(&cache, make_message_id(seed, 1, base + index), disposition),
                                 expected_states[index] == DELIVERY_DISPATCHED);
                expected_states[index] =
                    expected_states[index] == DELIVERY_DISPATCHED ? disposition : expected_states[index];
            }
        }
    }
}

static void restarted_sender_reusing_id_is_not_duplicate(void **state) {
    (void)state;
    for (uint32_t id = 100; id < 200; id++) {
        assert_int_equal(record_arrival(make_message_id(1, 0, id), true, SIZE_MAX), DELIVERY_UNSEEN);
        assert_true(dedup_cache_set_state(&cache, make_message_id(1, 0, id), DELIVERY_ACKED));
    }
    assert_int_equal(record_arrival(make_message_id(1, 0, 150), false, SIZE_MAX), DELIVERY_ACKED);
    assert_int_equal(record_arrival(make_message_id(1, 0, 150), true, SIZE_MAX), DELIVERY_UNSEEN);
    assert_int_equal(record_arrival(make_message_id(1, 0, 151), false, SIZE_MAX), DELIVERY_UNSEEN);
    assert_int_equal(record_arrival(make_message_id(1, 0, 150), false, SIZE_MAX), DELIVERY_DISPATCHED);
}

static void cache_tracks_one_million_senders(void **state) {
    (void)state;
    for (int pass = 0; pass < 2; pass++)
        for (uint32_t i = 0; i < 1000000; i++)
            if (record_arrival(make_message_id(i % 1000, i, i), false, 1000000) !=
                (pass == 0 ? DELIVERY_UNSEEN : DELIVERY_DISPATCHED))
                fail();
}

static void port_flood_evicts_only_entries_of_same_name(void **state) {
    (void)state;
    enum { CAPACITY = 1000, NAMES = 300 };
    for (uint32_t i = 0; i < 2 * NAMES; i++)
        assert_int_equal(record_arrival(make_message_id(1 + i / 2, i, 7), true, CAPACITY), DELIVERY_UNSEEN);
    for (uint32_t i = 0; i < 100 * CAPACITY; i++) { /* Every third port has a gap in its ids, which adds weight. */
        record_arrival(make_message_id(0, i, 7), true, CAPACITY);
        record_arrival(make_message_id(0, i, i % 3 == 0 ? 9 : 8), true, CAPACITY);
        assert_true(cache.weight <= CAPACITY);
    }
    for (uint32_t i = 0; i < 2 * NAMES; i++)
        assert_int_equal(record_arrival(make_message_id(1 + i / 2, i, 7), false, CAPACITY), DELIVERY_DISPATCHED);
    assert_int_equal(record_arrival(make_message_id(NAMES + 1, 0, 7), true, CAPACITY), DELIVERY_UNSEEN);
    assert_int_equal(record_arrival(make_message_id(NAMES + 1, 0, 7), false, CAPACITY), DELIVERY_DISPATCHED);
}

static void equal_weight_names_are_evicted_in_lru_order(void **state) {
    (void)state;
    for (uint64_t name = 0; name < 100; name++)
        record_arrival(make_message_id(name, 0, 7), true, 10);
    assert_int_equal(cache.names.table.count, 10);
    for (uint64_t name = 90; name < 100; name++)
        assert_int_equal(record_arrival(make_message_id(name, 0, 7), false, 10), DELIVERY_DISPATCHED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(random_duplicates_and_acks_match_reference_model, set_up_cache,
                                        tear_down_cache),
        cmocka_unit_test_setup_teardown(restarted_sender_reusing_id_is_not_duplicate, set_up_cache, tear_down_cache),
        cmocka_unit_test_setup_teardown(cache_tracks_one_million_senders, set_up_cache, tear_down_cache),
        cmocka_unit_test_setup_teardown(port_flood_evicts_only_entries_of_same_name, set_up_cache, tear_down_cache),
        cmocka_unit_test_setup_teardown(equal_weight_names_are_evicted_in_lru_order, set_up_cache, tear_down_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "server/memory/number_set.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#include "common/prng.h"

enum { LIMIT = 1 << 30, RANGE = 5000 };

static size_t used_at_start;

static size_t get_allocated_bytes(void) {
    return budget_get_used() - used_at_start;
}

static void assert_matches_model(const struct number_set *set, const bool *members, uint32_t base) {
    uint32_t next = UINT32_MAX;
    for (uint32_t i = RANGE; i-- > 0;) {
        next = members[i] ? base + i : next;
        assert_int_equal(number_set_contains(set, base + i), members[i]);
        assert_int_equal(number_set_find_next(set, base + i), next);
    }
    assert_int_equal(number_set_is_empty(set), next == UINT32_MAX);
}

static void test_set_matches_model_while_filling_and_emptying(void **state) {
    (void)state;
    const uint32_t bases[] = {0, UINT32_MAX - RANGE};
    for (size_t run = 0; run < 2; run++) {
        struct number_set set = {0};
        struct prng prng = {run};
        bool members[RANGE] = {0};
        for (uint32_t round = 0; round < 60; round++) {
            for (int i = 0; i < 2000; i++) {
                uint32_t number = (uint32_t)prng_next_below(&prng, RANGE);
                members[number] = round % 30 < 5 && prng_next_below(&prng, 3) > 0;
                if (members[number])
                    assert_true(number_set_add(&set, bases[run] + number, ALLOC_NEW_CLIENT));
                else
                    number_set_remove(&set, bases[run] + number);
            }
            assert_matches_model(&set, members, bases[run]);
        }
        for (uint32_t i = 0; i < RANGE; i++)
            number_set_remove(&set, bases[run] + i);
        assert_int_equal(get_allocated_bytes(), 0);
    }
}

static void test_dense_set_uses_under_three_bits_per_member_and_shrinks(void **state) {
    (void)state;
    enum { COUNT = 100000 };
    struct number_set set = {0};
    for (uint32_t i = 0; i < COUNT; i++)
        assert_true(number_set_add(&set, i, ALLOC_NEW_CLIENT));
    assert_in_range(get_allocated_bytes(), COUNT / 8, 3 * COUNT / 8);
    for (uint32_t i = 1; i < COUNT; i++)
        number_set_remove(&set, i);
    assert_in_range(get_allocated_bytes(), 1, 64);
    number_set_clear(&set);
    assert_int_equal(get_allocated_bytes(), 0);
}

static void test_add_without_memory_fails_and_leaves_set_unchanged(void **state) {
    (void)state;
    struct number_set set = {0};
    assert_true(number_set_add(&set, 100, ALLOC_NEW_CLIENT));
    budget_set_limit(1);
    assert_false(number_set_add(&set, 7, ALLOC_NEW_CLIENT));
    assert_true(number_set_add(&set, 101, ALLOC_NEW_CLIENT));
    budget_set_limit(LIMIT);
    assert_int_equal(number_set_find_next(&set, 0), 100);
    number_set_clear(&set);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_set_matches_model_while_filling_and_emptying),
        cmocka_unit_test(test_dense_set_uses_under_three_bits_per_member_and_shrinks),
        cmocka_unit_test(test_add_without_memory_fails_and_leaves_set_unchanged),
    };
    budget_set_limit(LIMIT);
    used_at_start = budget_get_used();
    return cmocka_run_group_tests(tests, NULL, NULL);
}

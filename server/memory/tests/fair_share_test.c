#include "server/memory/fair_share.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>
#include <sodium.h>

#include "common/prng.h"

enum { SOFT_LIMIT = 1 << 20, HARD_LIMIT = 2 << 20, CHARGE_AMOUNT = 100, GROUP_COUNT = 7, NAME_COUNT = 300 };

static bool try_charge(struct fair_share *shares, uint64_t group, uint64_t name) {
    return fair_share_try_charge(shares, (struct quota_owner){group, name}, CHARGE_AMOUNT,
                                 (struct resource_usage){shares->total, SOFT_LIMIT, HARD_LIMIT});
}

static void charge_until_rejected(struct fair_share *shares, uint64_t group, uint64_t name) {
    while (try_charge(shares, group, name)) {
    }
}

static void test_single_name_reaches_soft_limit_without_starving_others(void **state) {
    (void)state;
    struct fair_share shares = {0};
    charge_until_rejected(&shares, 1, 1);
    assert_in_range(shares.total, SOFT_LIMIT - CHARGE_AMOUNT, SOFT_LIMIT);
    for (int i = 0; i < 100; i++)
        assert_true(try_charge(&shares, 1, 2) && try_charge(&shares, 2, 1));
    assert_false(try_charge(&shares, 1, 1));
    assert_true(fair_share_is_heavy_user(&shares, (struct quota_owner){1, 1}));
    assert_false(fair_share_is_heavy_user(&shares, (struct quota_owner){1, 2}));
    assert_false(fair_share_is_heavy_user(&shares, (struct quota_owner){2, 1}));
    fair_share_destroy(&shares);
}

static void test_heavy_users_leave_capacity_for_new_name_in_group(void **state) {
    (void)state;
    struct fair_share shares = {0};
    for (uint64_t name = 0; name < 100; name++)
        charge_until_rejected(&shares, 1, name);
    assert_true(try_charge(&shares, 1, 100));
    fair_share_destroy(&shares);
}

static void test_groups_with_unlimited_names_leave_capacity_for_new_group(void **state) {
    (void)state;
    struct fair_share shares = {0};
    for (uint64_t group = 0; group < 100; group++)
        for (uint64_t name = 0; try_charge(&shares, group, name); name++)
            charge_until_rejected(&shares, group, name);
    assert_true(shares.total <= HARD_LIMIT);
    assert_true(try_charge(&shares, 100, 0));
    fair_share_destroy(&shares);
}

static void test_accounts_match_model_and_release_memory(void **state) {
    (void)state;
    static uint64_t model[GROUP_COUNT][NAME_COUNT];
    struct fair_share shares = {0};
    struct prng rng = {1};
    size_t initial_usage = budget_get_used();
    for (int step = 0; step < 200000; step++) {
        struct quota_owner owner = {prng_next_below(&rng, GROUP_COUNT), prng_next_below(&rng, NAME_COUNT)};
        uint64_t amount = prng_next_below(&rng, 4), *expected = &model[owner.group][owner.name];
        if (prng_next_below(&rng, 10) < (step / 20000 % 2 == 0 ? 6U : 0U)) {
            assert_true(fair_share_charge(&shares, owner, amount));
            *expected += amount;
        } else {
            fair_share_refund(&shares, owner, amount);
            *expected -= amount < *expected ? amount : *expected;
        }
        assert_int_equal(fair_share_get_charged(&shares, owner), *expected);
    }
    for (uint64_t i = 0; i < (uint64_t)GROUP_COUNT * NAME_COUNT; i++)
        fair_share_refund(&shares, (struct quota_owner){i / NAME_COUNT, i % NAME_COUNT},
                          model[i / NAME_COUNT][i % NAME_COUNT]);
    assert_int_equal(shares.total + shares.count + shares.group_count, 0);
    assert_true(budget_get_used() - initial_usage < 4096);
    fair_share_destroy(&shares);
    assert_int_equal(budget_get_used(), initial_usage);
}

static void test_flooded_fifo_never_rejects_light_user(void **state) {
    (void)state;
    struct fifo_share queue = {0};
    struct buffer_pool pool = {0};
    struct resource_usage usage = {0, SOFT_LIMIT, HARD_LIMIT};
    for (int iteration = 0; iteration < 20000; iteration++) {
        while (fifo_share_try_charge(&queue, &pool, (struct quota_owner){1, 1}, CHARGE_AMOUNT, usage))
            usage.used += CHARGE_AMOUNT;
        assert_true(fifo_share_try_charge(&queue, &pool, (struct quota_owner){1, 2}, CHARGE_AMOUNT, usage));
        usage.used -= (uint64_t)20 * CHARGE_AMOUNT;
    }
    fifo_share_trim(&queue, &pool, 0);
    assert_int_equal(queue.charges.bytes + queue.shares.capacity, 0);
    buffer_pool_trim(&pool);
    buffer_pool_trim(&pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_single_name_reaches_soft_limit_without_starving_others),
        cmocka_unit_test(test_heavy_users_leave_capacity_for_new_name_in_group),
        cmocka_unit_test(test_groups_with_unlimited_names_leave_capacity_for_new_group),
        cmocka_unit_test(test_accounts_match_model_and_release_memory),
        cmocka_unit_test(test_flooded_fifo_never_rejects_light_user),
    };
    budget_set_limit(1 << 30);
    return sodium_init() < 0 ? 1 : cmocka_run_group_tests(tests, NULL, NULL);
}

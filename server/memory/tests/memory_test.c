/* Tests the slot table, the hash index and the block queue against reference models, and checks that each releases all
 * of its budget charges. */
#include <stdlib.h>

#include "common/bytes.h"
#include "common/prng.h"
#include "common/testing.h"
#include "server/memory/block.h"
#include "server/memory/index.h"

enum { LARGE_BUDGET_BYTES = 1 << 30, KEY_COUNT = 20000, STEP_COUNT = 300000 };

static bool has_entry(const struct hash_index *index, uint64_t hash, uint32_t value) {
    INDEX_FOR_EACH (entry, index, hash)
        if (index_get_value(entry) == value)
            return true;
    return false;
}

/* Returns the hash of `key`. Every fourth key collides with the preceding key. */
static uint64_t hash_key(uint32_t key) {
    return prng_mix(key % 4 == 1 ? key - 1 : key);
}

static void test_index_matches_model_while_growing_and_shrinking(void **state) {
    (void)state;
    budget_set_limit(LARGE_BUDGET_BYTES);
    size_t initial_usage = budget_get_used();
    static bool present[KEY_COUNT];
    struct prng prng = {1};
    struct hash_index index;
    assert_true(index_init(&index, 3));
    for (unsigned step = 0; step < STEP_COUNT; step++) {
        uint32_t key = (uint32_t)prng_next_below(&prng, KEY_COUNT);
        bool should_be_present = prng_next_below(&prng, 100) < (step < STEP_COUNT / 2 ? 90 : 2);
        assert_int_equal(has_entry(&index, hash_key(key), key), present[key]);
        if (should_be_present && !present[key])
            assert_true(index_insert(&index, hash_key(key), key, ALLOC_NEW_CLIENT));
        else if (!should_be_present && present[key])
            index_remove(&index, hash_key(key), key);
        present[key] = should_be_present;
    }
    for (uint32_t key = 0; key < KEY_COUNT; key++)
        if (present[key])
            index_remove(&index, hash_key(key), key);
    assert_int_equal(budget_get_used(), initial_usage);
    index_destroy(&index);
}

static void test_table_separates_classes_and_unmaps_empty_chunks(void **state) {
    (void)state;
    budget_set_limit(LARGE_BUDGET_BYTES);
    enum { COUNT = 5 * TABLE_CHUNK_SLOTS, FIRST = 1 << 26 };
    static uint32_t slots[COUNT];
    const size_t strides[] = {8, 40};
    size_t initial_usage = budget_get_used();
    struct slot_table table;
    assert_true(table_init(&table, FIRST, 26, strides, COUNT_OF(strides)));
    assert_false(table_is_slot_mapped(&table, FIRST));
    for (uint32_t i = 0; i < COUNT; i++) {
        slots[i] = table_alloc_slot(&table, i % 2, ALLOC_NEW_CLIENT);
        assert_true(table_is_slot_mapped(&table, slots[i]));
        memset(table_get_slot(&table, slots[i]), (int)(i % 251), strides[i % 2]);
    }
    assert_false(table_is_slot_mapped(&table, FIRST - 1));
    assert_false(table_is_slot_mapped(&table, TABLE_INDEX_MASK));
    uint32_t visited_count = 0;
    for (uint32_t slot_index = 0; (slot_index = table_find_next(&table, slot_index)) != TABLE_NONE; slot_index++)
        visited_count++;
    assert_int_equal(visited_count, COUNT);
    table_free_slot(&table, slots[6]);
    assert_int_equal(table_alloc_slot(&table, 0, ALLOC_NEW_CLIENT), slots[6]);
    for (uint32_t i = 0; i < COUNT; i++) {
        const uint8_t *slot = table_get_slot(&table, slots[i]);
        assert_true(slot[0] == i % 251 && slot[strides[i % 2] - 1] == i % 251);
        table_free_slot(&table, slots[i]);
    }
    assert_int_equal(table_find_next(&table, 0), TABLE_NONE);
    assert_int_equal(budget_get_used(), initial_usage);
    table_destroy(&table);
}

static void test_run_is_reused_only_after_all_slots_are_freed(void **state) {
    (void)state;
    budget_set_limit(LARGE_BUDGET_BYTES);
    enum { RUN_COUNT = 300 }; /* more than fit in two chunks */
    size_t initial_usage = budget_get_used();
    struct slot_table table;
    assert_true(table_init(&table, 0, 20, &(size_t){28}, 1));
    for (uint32_t run = 0; run < RUN_COUNT; run++) {
        uint32_t index = table_alloc_run(&table, 0, run % 100, ALLOC_NEW_CLIENT);
        assert_int_equal(index, run * TABLE_RUN_SLOTS + run % 100);
        assert_false(table_alloc_in_run(&table, index));
        assert_true(table_alloc_in_run(&table, index + 100));
        *(uint32_t *)table_get_slot(&table, index + 100) = run;
    }
    table_free_slot(&table, 0);
    assert_int_equal(table_alloc_run(&table, 0, 0, ALLOC_NEW_CLIENT), RUN_COUNT * TABLE_RUN_SLOTS);
    table_free_slot(&table, 100);
    assert_int_equal(table.run_count, RUN_COUNT);
    assert_int_equal(table_alloc_run(&table, 0, 7, ALLOC_NEW_CLIENT), 7);
    for (uint32_t slot_index = 0; (slot_index = table_find_next(&table, slot_index)) != TABLE_NONE;
         slot_index++) { /* other chunks must survive an unmap */
        if (slot_index % TABLE_RUN_SLOTS >= 100)
            assert_int_equal(*(uint32_t *)table_get_slot(&table, slot_index), slot_index / TABLE_RUN_SLOTS);
        table_free_slot(&table, slot_index);
    }
    assert_int_equal(table.run_count, 0);
    table_destroy(&table);
    assert_int_equal(budget_get_used(), initial_usage);
}

static void test_budget_rejects_new_clients_before_essential_allocations(void **state) {
    (void)state;
    enum { LIMIT = 32 << 20 };
    budget_set_limit(LIMIT);
    struct slot_table table;
    assert_true(table_init(&table, 0, 28, &(size_t){480}, 1));
    while (table_alloc_slot(&table, 0, ALLOC_NEW_CLIENT) != TABLE_NONE)
        ;
    assert_in_range(budget_get_used(), LIMIT / 4 * 3, LIMIT / 8 * 7);
    assert_int_not_equal(table_alloc_slot(&table, 0, ALLOC_ESSENTIAL), TABLE_NONE);
    while (table_alloc_slot(&table, 0, ALLOC_ESSENTIAL) != TABLE_NONE)
        ;
    assert_in_range(budget_get_used(), LIMIT / 16 * 15, LIMIT);
    table_destroy(&table);
}

static void test_block_queue_preserves_byte_order(void **state) {
    (void)state;
    budget_set_limit(LARGE_BUDGET_BYTES);
    size_t initial_usage = budget_get_used();
    struct buffer_pool pool = {0};
    struct block_queue queue = {0};
    struct prng prng = {2};
    uint64_t written = 0, read = 0;
    for (unsigned step = 0; step < 2000; step++) {
        size_t size = 1 + prng_next_below(&prng, step % 16 == 0 ? BLOCK_LARGE_BYTES : 300);
        uint8_t *destination = block_queue_reserve(&queue, &pool, size, ALLOC_BACKLOG);
        for (size_t i = 0; i < size; i++)
            destination[i] = (uint8_t)prng_mix(written++);
        size = prng_next_below(&prng, queue.bytes + 1);
        block_queue_consume(&queue, &pool, size);
        read += size;
        assert_int_equal(queue.bytes, written - read);
        if (queue.bytes > 0)
            assert_int_equal(queue.head->bytes[queue.head->start], (uint8_t)prng_mix(read));
    }
    block_queue_consume(&queue, &pool, queue.bytes);
    assert_null(queue.head);
    buffer_pool_trim(&pool);
    buffer_pool_trim(&pool);
    assert_int_equal(budget_get_used(), initial_usage);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_index_matches_model_while_growing_and_shrinking),
        cmocka_unit_test(test_table_separates_classes_and_unmaps_empty_chunks),
        cmocka_unit_test(test_run_is_reused_only_after_all_slots_are_freed),
        cmocka_unit_test(test_budget_rejects_new_clients_before_essential_allocations),
        cmocka_unit_test(test_block_queue_preserves_byte_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

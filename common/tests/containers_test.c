/* Seeded property tests of the hash table, the dynamic array and the UTF-8 decoder. */
#include <locale.h>
#include <uchar.h>

#include "common/array.h"
#include "common/hash_table.h"
#include "common/testing.h"
#include "common/utf8.h"

struct entry {
    struct hash_node node;
    bool is_inserted;
};

static bool is_in_table(const struct hash_table *table, const struct entry *entry, uint64_t key) {
    HASH_TABLE_FOR_EACH (node, table, key / 7, key % 7)
        if (node == &entry->node)
            return true;
    return false;
}

static void count_node(struct hash_node *, void *count) {
    ++*(size_t *)count;
}

static void test_hash_table_matches_model_while_growing_and_shrinking(void **) {
    static struct entry entries[5000];
    struct hash_table table = {};
    struct prng rng = {1};
    size_t expected_count = 0;
    for (unsigned step = 0; step < 200'000; step++) {
        uint64_t key = prng_next_below(&rng, COUNT_OF(entries));
        struct entry *entry = &entries[key];
        assert_int_equal(is_in_table(&table, entry, key), entry->is_inserted);
        bool should_insert = step / 50'000 % 2 == 0;
        if (should_insert == entry->is_inserted)
            continue;
        if (should_insert)
            hash_table_insert(&table, &entry->node, key / 7, key % 7);
        else
            hash_table_remove(&table, &entry->node);
        entry->is_inserted = should_insert;
        expected_count += should_insert ? 1 : (size_t)-1;
        assert_in_range(table.mask + 1, expected_count, MAX(32 * (expected_count + 1), 256));
        if (step % 100 == 0) {
            size_t count = 0;
            hash_table_visit(&table, count_node, &count);
            assert_int_equal(count, expected_count);
        }
    }
    hash_table_clear(&table);
}

static void test_array_keeps_elements_when_it_grows(void **) {
    uint32_t *items = nullptr;
    size_t capacity = 0;
    for (uint32_t i = 0; i < 1000; i++) {
        if (!ARRAY_RESERVE(items, capacity, i + 1))
            abort();
        items[i] = i;
    }
    assert_in_range(capacity, 1000, 2000);
    for (uint32_t i = 0; i < 1000; i++)
        assert_int_equal(items[i], i);
    free(items);
}

static void test_utf8_decode_agrees_with_libc(void **) {
    assert_non_null(setlocale(LC_CTYPE, "C.UTF-8"));
    struct prng rng = {2};
    for (unsigned step = 0; step < 200'000; step++) {
        char bytes[4];
        prng_fill(&rng, bytes, sizeof bytes);
        for (size_t i = 1; i < sizeof bytes && step % 4 > 0; i++)
            bytes[i] = (char)(0x80 | (bytes[i] & 0x3f));
        size_t length = 1 + prng_next_below(&rng, sizeof bytes);
        char32_t expected;
        size_t expected_size = mbrtoc32(&expected, bytes, length, &(mbstate_t){});
        bool is_valid = expected_size <= length && expected <= 0x10ffff;
        uint32_t code_point;
        assert_int_equal(utf8_decode(bytes, length, &code_point), is_valid ? MAX(expected_size, 1) : 0);
        if (is_valid)
            assert_int_equal(code_point, expected);
    }
}

int main() {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_hash_table_matches_model_while_growing_and_shrinking),
        cmocka_unit_test(test_array_keeps_elements_when_it_grows),
        cmocka_unit_test(test_utf8_decode_agrees_with_libc),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

#include <stdio.h>

#include "common/bytes.h"
#include "common/netaddr.h"
#include "common/testing.h"
#include "common/textfile.h"
#include "common/units.h"

static void test_units_parse_applies_suffixes(void **state) {
    (void)state;
    static const struct {
        enum unit unit;
        const char *text;
        uint64_t value;
    } cases[] = {{UNIT_COUNT, "2M", 2000000}, {UNIT_BYTES, "256m", 256 << 20}, {UNIT_BYTES, "1.5 GiB", 3U << 29},
                 {UNIT_MILLIS, "1.5s", 1500}, {UNIT_MILLIS, "0", 0},           {UNIT_MILLIS, "2H", 7200000},
                 {UNIT_BOOLEAN, "Yes", 1},    {UNIT_BOOLEAN, "OFF", 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        uint64_t value = 99;
        assert_true(units_parse(cases[i].unit, cases[i].text, 0, UINT64_MAX, &value, &error));
        assert_int_equal(value, cases[i].value);
    }
}

static void test_units_parse_rejects_ambiguous_and_out_of_range_numbers(void **state) {
    (void)state;
    static const char *const counts[] = {
        "", "-1", "1,000", "1.000", "ten", "1e3", "18446744073709551616", "99999999999G"};
    struct error error;
    uint64_t value;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        assert_false(units_parse(UNIT_COUNT, counts[i], 0, UINT64_MAX, &value, &error));
    assert_false(units_parse(UNIT_MILLIS, "10", 0, UINT64_MAX, &value, &error));
    assert_contains(error.text, "with its unit");
    assert_false(units_parse(UNIT_BYTES, "3M", 1024, 2 << 20, &value, &error));
    assert_contains(error.text, "use 1K to 2M");
}

static void test_units_format_round_trips(void **state) {
    (void)state;
    struct prng prng = {1};
    for (int iteration = 0; iteration < 3000; iteration++) {
        enum unit unit = (enum unit)(iteration % 3);
        uint64_t value = prng_next_below(&prng, 5000) * (iteration % 2 ? 60000 : 1 << 20) + (iteration % 5 == 0),
                 parsed;
        char text[UNITS_TEXT_MAX];
        struct error error;
        assert_true(units_parse(unit, units_format(unit, value, text), 0, UINT64_MAX, &parsed, &error));
        assert_int_equal(parsed, value);
    }
}

static void test_address_requires_host_port_and_ipv6_brackets(void **state) {
    (void)state;
    static const char *const invalid_addresses[] = {"relay",    ":7400", "relay:", "relay:70000",
                                                    "::1:7400", "[::1]", "a b:1",  "a:1x"};
    struct hostport parts;
    struct error error;
    for (size_t i = 0; i < COUNT_OF(invalid_addresses); i++)
        assert_false(hostport_parse(invalid_addresses[i], &parts, &error));
    union netaddr address;
    char text[NETADDR_TEXT_MAX];
    assert_true(netaddr_resolve("[::ffff:127.0.0.2]:7400", &address, &error));
    assert_string_equal(netaddr_format(&address, text), "127.0.0.2:7400");
    assert_true(netaddr_is_loopback(&address));
    assert_false(netaddr_is_wildcard(&address));
}

/* Appends "section.key=value;" to the string at `output`. Fails for the key "wrong". */
static bool append_setting(void *output, const char *section, const char *key, const char *value, struct error *error) {
    if (strcmp(key, "wrong") == 0)
        return error_set(error, "no such key");
    sprintf((char *)output + strlen(output), "%s.%s=%s;", section, key, value);
    return true;
}

static void test_settings_parser_ignores_line_endings_case_and_comments(void **state) {
    (void)state;
    static const char *const variants[] = {
        "[relay]\nlisten = a:1\nworkers = 2\n",
        "\xef\xbb\xbf[relay]\r\nlisten = a:1\r\nworkers = 2",
        "[ RELAY ]\rListen=a:1\r\r    WORKERS\t=\xc2\xa0"
        "2  \r",
        "# note\n[relay] ; note\n  listen = \"a:1\" # note\n\tworkers = '2'\n",
    };
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        char output[256] = "";
        struct error error;
        assert_true(textfile_parse_settings("f", variants[i], strlen(variants[i]), append_setting, output, &error));
        assert_string_equal(output, "relay.listen=a:1;relay.workers=2;");
    }
}

static void test_settings_error_includes_file_and_line_number(void **state) {
    (void)state;
    char output[256] = "", overlong[400];
    struct error error;
    int length = sprintf(overlong, "[a]\nb = %0300d\n", 1);
    assert_false(textfile_parse_settings("f", overlong, (size_t)length, append_setting, output, &error));
    assert_contains(error.text, "f:2: the line is longer");
    assert_false(textfile_parse_settings("f", "\xff\xfe[\0a\0]\0", 8, append_setting, output, &error));
    assert_contains(error.text, "f:1: this is UTF-16");
    assert_false(textfile_parse_settings("f", "[a]\n\nwrong = 1\n", 15, append_setting, output, &error));
    assert_string_equal(error.text, "f:3: no such key");
    assert_false(textfile_parse_settings("f", "[a]\noops\nwrong = 1\n", 19, append_setting, output, &error));
    assert_contains(error.text, "f:2: expected");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_units_parse_applies_suffixes),
        cmocka_unit_test(test_units_parse_rejects_ambiguous_and_out_of_range_numbers),
        cmocka_unit_test(test_units_format_round_trips),
        cmocka_unit_test(test_address_requires_host_port_and_ipv6_brackets),
        cmocka_unit_test(test_settings_parser_ignores_line_endings_case_and_comments),
        cmocka_unit_test(test_settings_error_includes_file_and_line_number),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

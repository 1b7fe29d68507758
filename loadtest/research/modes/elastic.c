/* Measures the cost of the elastic ciphers, reproducing the paper's Tables 1 and 2 and Figures 2, 4, 6 and 8. */
#include "crypto/study/elastic.h"

#include <math.h>
#include <stdlib.h>

#include "common/prng.h"
#include "crypto/study/wrapped.h"
#include "loadtest/report/stopwatch.h"
#include "loadtest/research/modes/sections.h"

enum { TRIAL_NS = 1000000, MESSAGE_COUNT = 32, TABLE_1_LENGTHS = 3 };
enum method {
    METHOD_PADDING,
    METHOD_BELLARE_ROGAWAY,
    METHOD_PATEL,
    METHOD_ELASTIC,
    METHOD_ELASTIC_NO_PERMUTATIONS,
    METHOD_COUNT
};

static const char *const method_names[METHOD_COUNT] = {"padding", "Bellare-Rogaway", "Patel", "elastic",
                                                       "elastic, no permutations"};

/* The paper's Tables 1 and 2, in the order of base_ciphers. */
static const struct {
    unsigned rounds[TABLE_1_LENGTHS], key_bytes[TABLE_1_LENGTHS];
    unsigned rounds_per_cycle; /* as Table 1 counts them */
    double ratio_to_base, ratio_to_aes;
} paper_keys[BASE_CIPHER_COUNT] = {
    {{10, 11, 20}, {180, 208, 676}, 1, 5.94, 5.94},
    {{9, 10, 18}, {340, 383, 980}, 1, 43.54, 6.89},
    {{4, 5, 8}, {196, 246, 444}, 1, 119.24, 6.09},
    {{20, 21, 40}, {516, 562, 1652}, 4, 6.29, 7.84},
};

/* The figures to reproduce, with the values that the paper's text gives for its Linux machine. */
static const struct figure {
    const char *name;
    const struct base_cipher *cipher;
    unsigned number;
    bool has_no_permutation_variant; /* also plot the cipher without its permutations */
    double patel_rate, first_rate, last_rate;
    unsigned break_even_bytes[2][METHOD_ELASTIC]; /* [with, without permutations][baseline]; 0 if never faster */
} figures[] = {
    {"AES, step by step", &base_aes_bytewise, 2, false, 96, 186, 69, {{25, 32, 32}}},
    {"AES, with tables", &base_aes, 2, false, 18, NAN, NAN, {{0, 21, 30}}},
    {"Camellia", &base_camellia, 4, true, 61, NAN, NAN, {{0, 22, 21}, {19, 25, 23}}},
    {"MISTY1", &base_misty1, 6, true, 51, NAN, NAN, {{12, 16, 16}, {12, 16, 16}}},
    {"RC6", &base_rc6, 8, false, 52, NAN, NAN, {{20, 29, 29}}},
};

/* Messages of one block plus some extra bytes, and a key for every method. */
struct elastic_workload {
    struct elastic_params shape;
    enum method method;
    uint8_t secret[WRAPPED_KEY_BYTES];
    struct base_key base_key;
    struct wrapped_key wrapped;
    struct elastic_key elastic;
    uint8_t messages[MESSAGE_COUNT][ELASTIC_MAX_BLOCK_BYTES];
};

static void expand_base_key(void *context) {
    struct elastic_workload *workload = context;
    base_set_key(&workload->base_key, workload->shape.cipher, workload->secret);
}

static void expand_elastic_key(void *context) {
    struct elastic_workload *workload = context;
    struct error error;
    if (!elastic_set_key(&workload->elastic, workload->shape, workload->secret, &error))
        abort(); /* Every shape here is valid. */
}

static void init_workload(struct elastic_workload *workload, const struct base_cipher *cipher, size_t extra_bytes,
                          enum method method) {
    struct prng prng = {extra_bytes};
    workload->shape = (struct elastic_params){cipher, cipher->block_bits + 8 * (unsigned)extra_bytes,
                                              .omit_permutations = method == METHOD_ELASTIC_NO_PERMUTATIONS};
    workload->method = method;
    prng_fill(&prng, workload->secret, sizeof workload->secret);
    prng_fill(&prng, workload->messages, sizeof workload->messages);
    expand_base_key(workload);
    expand_elastic_key(workload);
    wrapped_set_key(&workload->wrapped, method == METHOD_PATEL ? WRAPPED_PATEL : WRAPPED_BELLARE_ROGAWAY, cipher,
                    workload->secret);
}

static void encrypt_messages(void *context) {
    struct elastic_workload *workload = context;
    size_t block_bytes = base_get_block_bytes(workload->shape.cipher),
           extra_bytes = elastic_get_block_bytes(workload->shape) - block_bytes;
    for (size_t i = 0; i < MESSAGE_COUNT; i++) {
        uint8_t *message = workload->messages[i];
        if (workload->method == METHOD_PADDING) {
            base_encrypt(&workload->base_key, message, message);
            base_encrypt(&workload->base_key, message + block_bytes, message + block_bytes);
        } else if (workload->method < METHOD_ELASTIC) {
            wrapped_encrypt(&workload->wrapped, message, extra_bytes);
        } else {
            elastic_encrypt(&workload->elastic, message, message);
        }
    }
}

static void report_key_sizes(struct modes_report *report) {
    page_add_text(report->page, PAGE_SUBHEADING, "Table 1: bytes of expanded key");
    struct table *table =
        table_new(NULL, "Cipher", "Block bytes", "Rounds", "Paper's rounds", "Key bytes", "Paper's key bytes", NULL);
    for (size_t i = 0; i < BASE_CIPHER_COUNT; i++) {
        unsigned b = base_ciphers[i]->block_bits, bits[TABLE_1_LENGTHS] = {b, b + 8, 2 * b};
        for (size_t length = 0; length < TABLE_1_LENGTHS; length++) {
            struct elastic_params shape = {.cipher = base_ciphers[i], .bits = bits[length]};
            table_add_text(table, "%s", shape.cipher->name);
            table_add_number(table, (double)elastic_get_block_bytes(shape));
            table_add_number(table, elastic_get_round_count(shape) * paper_keys[i].rounds_per_cycle);
            table_add_number(table, paper_keys[i].rounds[length]);
            table_add_number(table, (double)elastic_get_key_bytes(shape));
            table_add_number(table, paper_keys[i].key_bytes[length]);
        }
    }
    modes_report_add_table(report, "key_bytes", table);
    page_add_text(report->page, PAGE_PARAGRAPH, "%s",
                  "Where the paper's table and its text disagree, this follows the text. Camellia with ten rounds has "
                  "three FL layers, and the table counts two. RC6 is whitened after each cycle of four rounds, and the "
                  "table counts whitening after every round; its 21 rounds are no whole number of cycles.");
}

static void report_key_setup_times(struct modes_report *report) {
    struct stopwatch base_timers[BASE_CIPHER_COUNT] = {0}, elastic[BASE_CIPHER_COUNT] = {0};
    struct elastic_workload workload;
    for (uint64_t iteration = 0; iteration < report->trial_count * BASE_CIPHER_COUNT; iteration++) {
        size_t i = iteration % BASE_CIPHER_COUNT;
        init_workload(&workload, base_ciphers[i], 0, METHOD_ELASTIC);
        stopwatch_run_trial(&base_timers[i], TRIAL_NS, expand_base_key, &workload);
        stopwatch_run_trial(&elastic[i], TRIAL_NS, expand_elastic_key, &workload);
    }
    page_add_text(report->page, PAGE_SUBHEADING, "Table 2: time to set up a key");
    struct table *table = table_new(NULL, "Cipher", "Elastic ns", "Ordinary ns", "Times its own", "Paper's, own",
                                    "Times AES's", "Paper's, AES", NULL);
    for (size_t i = 0; i < BASE_CIPHER_COUNT; i++) {
        table_add_text(table, "%s", base_ciphers[i]->name);
        table_add_estimate(table, stopwatch_estimate_ns(&elastic[i]));
        table_add_estimate(table, stopwatch_estimate_ns(&base_timers[i]));
        table_add_estimate(table, stopwatch_estimate_ratio(&elastic[i], &base_timers[i]));
        table_add_number(table, paper_keys[i].ratio_to_base);
        table_add_estimate(table, stopwatch_estimate_ratio(&elastic[i], &base_timers[0]));
        table_add_number(table, paper_keys[i].ratio_to_aes);
    }
    modes_report_add_table(report, "key_time", table);
    page_add_text(
        report->page, PAGE_PARAGRAPH, "%s",
        "The paper calls these rates, but they are times. RC4 takes 768 steps before its first key byte, each "
        "waiting on the last, so all four elastic ciphers cost much the same. The ratios therefore mostly tell "
        "how quick each ordinary schedule is, which depends on its code and on the CPU.");
}

static void add_length_cell(struct table *table, size_t bytes) {
    if (bytes == 0)
        table_add_text(table, "never");
    else
        table_add_text(table, "%zu", bytes);
}

/* One stopwatch per method, for one message length. */
struct method_timings {
    struct stopwatch stopwatches[METHOD_COUNT];
};

/* Returns the encryption rate of `method`, scaled so that padding is 100. */
static struct estimate estimate_relative_rate(const struct method_timings *timings, enum method method) {
    return stats_scale(stopwatch_estimate_ratio(&timings->stopwatches[METHOD_PADDING], &timings->stopwatches[method]),
                       100);
}

/* Returns the longest message, in bytes, for which `method` is significantly faster than `baseline`; 0 if there is
 * none. */
static size_t find_break_even_bytes(const struct method_timings *timings_by_length, size_t block_bytes,
                                    enum method method, enum method baseline) {
    for (size_t extra_bytes = block_bytes; extra_bytes > 0; extra_bytes--) {
        const struct stopwatch *stopwatches = timings_by_length[extra_bytes - 1].stopwatches;
        if (stats_compare(stopwatch_estimate_ratio(&stopwatches[baseline], &stopwatches[method]),
                          stats_make_exact(1)) == STATS_HIGHER)
            return block_bytes + extra_bytes;
    }
    return 0;
}

static void add_rate_row(struct table *rates, const struct figure *figure, const struct method_timings *timings,
                         enum method method, size_t bytes, double paper_rate) {
    table_add_text(rates, "%s", figure->name);
    table_add_text(rates, "%s", method_names[method]);
    table_add_number(rates, (double)bytes);
    table_add_estimate(rates, estimate_relative_rate(timings, method));
    table_add_number(rates, paper_rate);
}

static void measure_figure(struct modes_report *report, const struct figure *figure, struct table *rates,
                           struct table *break_even) {
    struct method_timings timings_by_length[BASE_MAX_BLOCK_BYTES] = {0};
    struct elastic_workload workload;
    size_t block_bytes = base_get_block_bytes(figure->cipher);
    enum method method_count = figure->has_no_permutation_variant ? METHOD_COUNT : METHOD_ELASTIC_NO_PERMUTATIONS;
    for (uint64_t iteration = 0; iteration < report->trial_count * block_bytes; iteration++)
        for (enum method method = 0; method < method_count; method++) {
            init_workload(&workload, figure->cipher, iteration % block_bytes + 1, method);
            stopwatch_run_trial(&timings_by_length[iteration % block_bytes].stopwatches[method], TRIAL_NS,
                                encrypt_messages, &workload);
        }

    char title[64];
    snprintf(title, sizeof title, "Figure %u: %s", figure->number, figure->name);
    struct chart *chart =
        page_add_chart(report->page, chart_new_lines(title, (struct chart_axis){.label = "Message (bytes)"},
                                                     (struct chart_axis){.label = "Rate (padding = 100)"}));
    for (enum method method = 0; method < method_count; method++)
        for (size_t extra_bytes = 1; extra_bytes <= block_bytes; extra_bytes++)
            chart_add_point(chart, method_names[method], (double)(block_bytes + extra_bytes),
                            estimate_relative_rate(&timings_by_length[extra_bytes - 1], method));
    add_rate_row(rates, figure, &timings_by_length[0], METHOD_ELASTIC, block_bytes + 1, figure->first_rate);
    add_rate_row(rates, figure, &timings_by_length[block_bytes - 1], METHOD_ELASTIC, 2 * block_bytes,
                 figure->last_rate);
    add_rate_row(rates, figure, &timings_by_length[0], METHOD_BELLARE_ROGAWAY, block_bytes + 1, 50);
    add_rate_row(rates, figure, &timings_by_length[0], METHOD_PATEL, block_bytes + 1, figure->patel_rate);
    for (enum method method = METHOD_ELASTIC; method < method_count; method++) {
        table_add_text(break_even, "%s%s", figure->name,
                       method == METHOD_ELASTIC_NO_PERMUTATIONS ? ", no permutations" : "");
        for (enum method baseline = 0; baseline < METHOD_ELASTIC; baseline++) {
            add_length_cell(break_even, find_break_even_bytes(timings_by_length, block_bytes, method, baseline));
            add_length_cell(break_even, figure->break_even_bytes[method - METHOD_ELASTIC][baseline]);
        }
    }
}

static void report_rates(struct modes_report *report) {
    page_add_text(report->page, PAGE_SUBHEADING, "Figures 2, 4, 6 and 8: rate against padding");
    page_add_text(
        report->page, PAGE_PARAGRAPH, "%s",
        "Messages of one to two blocks, encrypted in the time that padding to two blocks takes for 100. Every "
        "method uses the same round functions, in plain C without AES instructions.");
    struct table *rates = table_new("Rates, with padding as 100", "Cipher", "Method", "Bytes", "Rate", "Paper's", NULL);
    struct table *break_even = table_new(
        "The longest message, in bytes, at which the elastic cipher is clearly faster than each rival", "Cipher",
        "Padding", "Paper: padding", "Bellare-Rogaway", "Paper: B-R", "Patel", "Paper: Patel", NULL);
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        measure_figure(report, &figures[i], rates, break_even);
    modes_report_add_table(report, "rates", rates);
    modes_report_add_table(report, "break_even", break_even);
    page_add_text(
        report->page, PAGE_PARAGRAPH, "%s",
        "The paper's values are the ones in its text, from a Pentium 4. An elastic cipher saves rounds, and pays "
        "for whitening, swaps and two permutations, so the cheaper a round is, the sooner padding wins. Here a "
        "swap is a few operations on 128-bit integers, where the paper's went by bytes or words; that favours "
        "the elastic ciphers at long blocks. Against them, today's CPUs can overlap padding's two independent "
        "blocks. Patel's rate is mostly that of SHA-256 against the cipher's. For Bellare-Rogaway the paper "
        "measured only AES, and assumed 50 elsewhere. It also says that step-by-step AES beats Patel at every "
        "length, though its own rates, 69 and 96, say otherwise.");
}

bool section_run_elastic(struct modes_report *report, struct error *error) {
    (void)error;
    page_add_text(report->page, PAGE_HEADING, "Elastic block ciphers");
    page_add_text(
        report->page, PAGE_PARAGRAPH, "%s",
        "Cook, Yung and Keromytis stretch a cipher's block to any length up to twice its own, to avoid padding.");
    report_key_sizes(report);
    report_key_setup_times(report);
    report_rates(report);
    return true;
}

/* Reproduces the paper's Table 3: the share of duplicate ciphertext blocks under ECB and the elastic modes. */
#include "crypto/study/repeats.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "common/prng.h"
#include "loadtest/report/text.h"
#include "loadtest/research/modes/sections.h"

enum { SAMPLE_BYTES = 160000, KEY_COUNT = 10 }; /* as in the paper */

static void generate_synthetic_log(char *text) {
    static const char *const paths[] = {"/", "/index.html", "/style.css", "/images/logo.png", "/docs/manual.html"};
    static const char *const agents[] = {"curl/7.88.1", "Mozilla/5.0 (X11; Linux x86_64; rv:115.0) Firefox/115.0"};
    struct prng prng = {1};
    for (size_t offset = 0, second = 0; offset < SAMPLE_BYTES; second += prng_next_below(&prng, 30)) {
        unsigned visitor = (unsigned)prng_next_below(&prng, 250),
                 path = (unsigned)prng_next_below(&prng, COUNT_OF(paths));
        offset +=
            (size_t)snprintf(text + offset, SAMPLE_BYTES + 1 - offset,
                             "192.0.2.%u - - [01/Jan/2007:%02zu:%02zu:%02zu +0000] \"GET %s HTTP/1.1\" 200 %u \"%s\"\n",
                             visitor, second / 3600, second / 60 % 60, second % 60, paths[path], 1013 * (path + 1),
                             agents[visitor % COUNT_OF(agents)]);
    }
}

static bool read_file_prefix(const char *path, char *text, size_t *length, struct error *error) {
    FILE *file = fopen(path, "rbe");
    *length = file != NULL ? fread(text, 1, SAMPLE_BYTES, file) : 0;
    bool ok = (file != NULL && !ferror(file)) || error_set(error, "cannot read %s: %s", path, strerror(errno));
    if (file != NULL)
        fclose(file);
    return ok;
}

/* Sets each mode's entry in `percents`, initially 0, to its highest percentage of duplicate blocks over KEY_COUNT
 * keys. */
static bool measure_max_duplicate_percents(const char *text, size_t length, double percents[REPEATS_MODE_COUNT],
                                           struct error *error) {
    struct prng prng = {1};
    for (size_t trial = 0; trial < KEY_COUNT; trial++) {
        uint8_t secret[BASE_KEY_BYTES];
        prng_fill(&prng, secret, sizeof secret);
        for (enum repeats_mode mode = 0; mode < REPEATS_MODE_COUNT; mode++) {
            struct repeat_counts repeats;
            if (!repeats_count_blocks(mode, secret, (const uint8_t *)text, length, &repeats, error))
                return false;
            percents[mode] = fmax(percents[mode], 100.0 * (double)repeats.matches / (double)repeats.blocks);
        }
    }
    return true;
}

static void add_row(struct table *table, const char *name, size_t length, const double percents[REPEATS_MODE_COUNT]) {
    table_add_text(table, "%s", name);
    table_add_number(table, (double)length);
    for (size_t mode = 0; mode < REPEATS_MODE_COUNT; mode++)
        table_add_number(table, percents[mode]);
}

bool section_run_repeats(struct modes_report *report, struct error *error) {
    char *text = exit_if_null(malloc(SAMPLE_BYTES + 1));
    size_t length = SAMPLE_BYTES;
    double percents[REPEATS_MODE_COUNT] = {0};
    if (report->file == NULL)
        generate_synthetic_log(text);
    bool ok = (report->file == NULL || read_file_prefix(report->file, text, &length, error)) &&
              measure_max_duplicate_percents(text, length, percents, error);
    free(text);
    if (!ok)
        return false;
    page_add_text(report->page, PAGE_HEADING, "Repeated blocks");
    struct table *table = table_new("Table 3: percent of blocks that equal an earlier one, at the worst of ten keys",
                                    "File", "Bytes", "ECB", "Elastic ECB", "Elastic Chaining", NULL);
    add_row(table, report->file != NULL ? report->file : "a made-up web log; try --file", length, percents);
    add_row(table, "the paper's emails", SAMPLE_BYTES, (const double[]){13.62, 0.85, NAN});
    add_row(table, "the paper's email log", SAMPLE_BYTES, (const double[]){34.38, 9.46, NAN});
    add_row(table, "the paper's web log", SAMPLE_BYTES, (const double[]){38.70, 7.49, NAN});
    modes_report_add_table(report, "repeats", table);
    page_add_text(
        report->page, PAGE_PARAGRAPH, "%s",
        "The shares belong to the file, and the paper's files are not published. They also grow with its length, "
        "so only the first 160,000 bytes count, as in the paper. Elastic ECB shows a repeat only where both "
        "start and length agree, so it thins repeats out without hiding them.");
    return true;
}

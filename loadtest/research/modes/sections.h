/* The sections of throng-load modes, which --part selects. Each runs its experiments and appends to the report. */
#ifndef THRONG_LOADTEST_RESEARCH_MODES_SECTIONS_H
#define THRONG_LOADTEST_RESEARCH_MODES_SECTIONS_H

#include <stdint.h>

#include "loadtest/report/page.h"

struct modes_report {
    uint64_t size;    /* the only message size to rank, or 0 for all default sizes */
    const char *file; /* input for the duplicate block count, or NULL for a synthetic log */
    uint64_t trial_count, sequence_count;

    struct page *page;
    json_t *rows;    /* of the ranking */
    json_t *tables;  /* of the other sections, by name */
    json_t *skipped; /* reasons, by name */
};

/* Times the modes, suites and elastic ciphers, and ranks them for each message size. */
bool section_run_ranking(struct modes_report *report, struct error *error);

/* Tests each mode's properties, and compares them with the article's table. */
bool section_run_properties(struct modes_report *report, struct error *error);

/* Measures the elastic ciphers' key sizes, key setup time and encryption rate. */
bool section_run_elastic(struct modes_report *report, struct error *error);

/* Counts duplicate ciphertext blocks under ECB and the elastic modes. */
bool section_run_repeats(struct modes_report *report, struct error *error);

/* Runs dieharder on the ciphers' output. Listed as skipped if dieharder cannot be run. */
bool section_run_randomness(struct modes_report *report, struct error *error);

/* Adds the completed `table` to the page, which takes ownership of it, and to the JSON under `name`. */
static inline void modes_report_add_table(struct modes_report *report, const char *name, struct table *table) {
    json_object_set_new(report->tables, name, table_to_json(page_add_table(report->page, table)));
}

#endif

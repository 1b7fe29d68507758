/* A report of headings, paragraphs, tables and charts, saved as one self-contained HTML file or printed without its
 * charts. Text is always escaped, never interpreted as markup. */
#ifndef THRONG_LOADTEST_REPORT_PAGE_H
#define THRONG_LOADTEST_REPORT_PAGE_H

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/error.h"
#include "loadtest/report/chart.h"
#include "loadtest/report/table.h"

struct page;

enum page_style {
    PAGE_HEADING, /* also listed in the table of contents */
    PAGE_SUBHEADING,
    PAGE_PARAGRAPH,
    PAGE_LIST_ITEM, /* consecutive items form one list */
    PAGE_NOTE,      /* a highlighted paragraph: a result or a warning */
};

/* Creates an empty page. `title` is copied. */
struct page *page_new(const char *title);

/* Frees `page` with its tables and charts. Accepts NULL. */
void page_free(struct page *page);

/* Appends a block of printf-formatted text in `style`. */
__attribute__((format(printf, 3, 4))) void page_add_text(struct page *page, enum page_style style, const char *format,
                                                         ...);

/* Appends `table`, transfers its ownership to `page`, and returns it. It may be filled until the page is rendered. */
struct table *page_add_table(struct page *page, struct table *table);

/* Appends `chart`, transfers its ownership to `page`, and returns it. It may be filled until the page is rendered. */
struct chart *page_add_chart(struct page *page, struct chart *chart);

/* Appends a section that shows `machine`, an object from machine_describe. */
void page_add_machine_info(struct page *page, json_t *machine);

/* Creates `directory` and its parents, and checks that it is writable and that gnuplot runs. Call it before
 * measuring. */
bool page_prepare_directory(const char *directory, struct error *error);

/* Renders `page` as HTML, including its charts, and atomically replaces the file at `path`. */
bool page_save(const struct page *page, const char *path, struct error *error);

/* Prints `page` as plain text for a terminal, without its charts. */
void page_print(const struct page *page, FILE *out);

#endif

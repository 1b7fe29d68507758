#include "loadtest/report/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/bytes.h"
#include "loadtest/report/text.h"

enum cell_kind { CELL_TEXT, CELL_NUMBER, CELL_ESTIMATE };

struct cell {
    enum cell_kind kind;
    char *text; /* formatted for display */
    struct estimate value;
};

struct table {
    char *caption;
    struct cell *cells; /* row-major; the first row holds the headings */
    size_t count, capacity, column_count;
};

static void add_cell(struct table *table, struct cell cell) {
    APPEND_OR_EXIT(table->cells, table->count, table->capacity, cell);
}

struct table *table_new(const char *caption, ...) {
    struct table *table = exit_if_null(calloc(1, sizeof *table));
    table->caption = caption != NULL ? text_format("%s", caption) : NULL;
    va_list headings;
    va_start(headings, caption);
    for (const char *heading; (heading = va_arg(headings, const char *)) != NULL;)
        table_add_column(table, "%s", heading);
    va_end(headings);
    return table;
}

void table_free(struct table *table) {
    if (table == NULL)
        return;
    for (size_t i = 0; i < table->count; i++)
        free(table->cells[i].text);
    free(table->cells);
    free(table->caption);
    free(table);
}

void table_add_column(struct table *table, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_cell(table, (struct cell){.text = text_vformat(format, arguments)});
    va_end(arguments);
    table->column_count++;
}

void table_add_text(struct table *table, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_cell(table, (struct cell){.text = text_vformat(format, arguments)});
    va_end(arguments);
}

static void add_value(struct table *table, enum cell_kind kind, struct estimate value) {
    char text[TEXT_NUMBER_MAX];
    add_cell(table, (struct cell){kind, text_format("%s", text_format_estimate(value, text)), value});
}

void table_add_number(struct table *table, double value) {
    add_value(table, CELL_NUMBER, stats_make_exact(value));
}

void table_add_estimate(struct table *table, struct estimate estimate) {
    add_value(table, CELL_ESTIMATE, estimate);
}

/* Returns the highest cell_kind among the cells of `column`. */
static enum cell_kind get_column_kind(const struct table *table, size_t column) {
    enum cell_kind kind = CELL_TEXT;
    for (size_t i = column; i < table->count; i += table->column_count)
        kind = MAX(kind, table->cells[i].kind);
    return kind;
}

static bool is_last_in_row(const struct table *table, size_t index) {
    return (index + 1) % table->column_count == 0 || index + 1 == table->count;
}

static int count_code_points(const char *text) {
    int count = 0;
    for (; *text != '\0'; text++)
        count += (*text & 0xc0) != 0x80;
    return count;
}

static int get_column_width(const struct table *table, size_t column) {
    int width = 0;
    for (size_t i = column; i < table->count; i += table->column_count)
        width = MAX(width, count_code_points(table->cells[i].text));
    return width;
}

void table_print(const struct table *table, FILE *out) {
    if (table->caption != NULL)
        fprintf(out, "%s\n", table->caption);
    for (size_t i = 0; i < table->count; i++) {
        size_t column = i % table->column_count;
        const char *text = table->cells[i].text;
        int padding = get_column_width(table, column) - count_code_points(text);
        int left_padding = get_column_kind(table, column) == CELL_TEXT ? 0 : padding;
        fprintf(out, "%*s%s", left_padding, "", text);
        if (is_last_in_row(table, i))
            fputc('\n', out);
        else
            fprintf(out, "%*s  ", padding - left_padding, "");
    }
}

void table_print_html(const struct table *table, FILE *out) {
    fputs("<div class=\"scroll\"><table>\n", out);
    if (table->caption != NULL) {
        fputs("<caption>", out);
        text_write_html_escaped(out, table->caption);
        fputs("</caption>\n", out);
    }
    for (size_t i = 0; i < table->count; i++) {
        size_t column = i % table->column_count;
        const char *element = i < table->column_count ? "th" : "td";
        fprintf(out, "%s<%s%s>", column == 0 ? "<tr>" : "", element,
                get_column_kind(table, column) == CELL_TEXT ? "" : " class=\"number\"");
        text_write_html_escaped(out, table->cells[i].text);
        fprintf(out, "</%s>%s", element, is_last_in_row(table, i) ? "</tr>\n" : "");
    }
    fputs("</table></div>\n", out);
}

static void write_csv_text(FILE *out, const char *text, const char *suffix) {
    bool is_formula = strspn(text + strspn(text, " "), "=+-@") > 0;
    bool quoted = strpbrk(text, "\",;") != NULL;
    fprintf(out, "%s%s", quoted ? "\"" : "", is_formula ? "'" : "");
    for (; *text != '\0'; text++)
        fprintf(out, *text == '"' ? "\"%c" : "%c", *text);
    fprintf(out, "%s%s", suffix, quoted ? "\"" : "");
}

static void write_csv_number(FILE *out, double value) {
    if (isfinite(value))
        fprintf(out, "%.15g", value);
}

void table_print_csv(const struct table *table, FILE *out) {
    for (size_t i = 0; i < table->count; i++) {
        const struct cell *cell = &table->cells[i];
        if (cell->kind == CELL_TEXT)
            write_csv_text(out, cell->text, "");
        else
            write_csv_number(out, cell->value.mean);
        if (get_column_kind(table, i % table->column_count) == CELL_ESTIMATE) {
            fputc(',', out);
            if (i < table->column_count)
                write_csv_text(out, cell->text, "_margin");
            else if (cell->kind == CELL_ESTIMATE)
                write_csv_number(out, cell->value.margin);
        }
        fputs(is_last_in_row(table, i) ? "\r\n" : ",", out);
    }
}

bool table_save_csv(const struct table *table, const char *path, struct error *error) {
    struct text_buffer buffer;
    text_buffer_open(&buffer);
    table_print_csv(table, buffer.stream);
    return text_buffer_save(&buffer, path, error);
}

static json_t *cell_to_json(const struct cell *cell) {
    double number = cell->value.mean;
    if (cell->kind == CELL_TEXT)
        return json_string(cell->text);
    if (cell->kind == CELL_ESTIMATE)
        return stats_estimate_to_json(cell->value);
    bool is_integer = number == floor(number) && fabs(number) < 0x1p53;
    return is_integer ? json_integer((json_int_t)number) : stats_number_to_json(number);
}

json_t *table_to_json(const struct table *table) {
    json_t *rows = exit_if_null(json_array()), *row = NULL;
    for (size_t i = table->column_count; i < table->count; i++) {
        size_t column = i % table->column_count;
        if (column == 0)
            json_array_append_new(rows, row = exit_if_null(json_object()));
        json_object_set_new(row, table->cells[column].text, cell_to_json(&table->cells[i]));
    }
    return rows;
}

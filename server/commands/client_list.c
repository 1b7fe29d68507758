/* A list is a table if one of its first rows has the heading of the name column. Otherwise it has one name per line. */
#include "server/commands/client_list.h"

#include <ctype.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/array.h"
#include "common/bytes.h"
#include "common/cli.h"
#include "common/textfile.h"
#include "common/utf8.h"
#include "server/commands/columns.h"
#include "server/commands/csv.h"
#include "server/commands/list_checks.h"

enum { LIST_MAX_BYTES = 256 << 20, LIST_MAX_TITLE_LINES = 100, NO_COLUMN = CSV_MAX_COLUMNS };

struct list_parser {
    const struct client_list_source *source;
    const char *heading;
    const char *group;
    struct client_list *names;
    struct csv_cursor cursor;
    unsigned line; /* the line to report in an error; 0 for none */
    char separator;
    size_t column_count, name_column, columns[COLUMN_COUNT];
    struct csv_row row;
};

static bool parse_name(const char *text, size_t length, char name[NAME_BYTES], struct error *error) {
    if (name_parse(text, length, name, error))
        return true;
    char suggestion[NAME_BYTES];
    size_t colon_count = 0;
    for (size_t i = 0; i < length; i++) {
        if (length > NAME_MAX_LENGTH || (text[i] != ':' && !isxdigit((unsigned char)text[i])))
            return false;
        colon_count += text[i] == ':';
        suggestion[i] = (char)(text[i] == ':' ? '-' : tolower((unsigned char)text[i]));
    }
    if (colon_count >= 2)
        error_format(error, "\"%.*s\" is not a valid name, since a colon starts a port; write it as %.*s", (int)length,
                     text, (int)length, suggestion);
    return false;
}

/* Returns whether `text` is a spreadsheet formula error, such as #N/A or #REF!. Treating one as a comment would
 * silently omit its client. */
static bool is_failed_formula(const char *text, size_t length) {
    if (length < 3 || text[0] != '#' || strspn(text + 1, "ABCDEFGHIJKLMNOPQRSTUVWXYZ/0!?") < length - 1)
        return false;
    return text[length - 1] == '!' || text[length - 1] == '?' || memchr(text, '/', length) != NULL;
}

/* Appends a client named `text` to the list and returns it, or NULL with `error` set. */
static struct named_client *add_client(struct list_parser *parser, const char *text, size_t length,
                                       struct error *error) {
    struct client_list *names = parser->names;
    if (!ARRAY_RESERVE(names->items, names->capacity, names->count + 1)) {
        error_format(error, "out of memory");
        return NULL;
    }
    struct named_client *client = &names->items[names->count++];
    *client = (struct named_client){.line = parser->line};
    snprintf(client->group, NAME_BYTES, "%s", parser->group);
    bool valid = parse_name(text, length, client->name, error);
    if (is_failed_formula(text, length)) {
        error_format(error, "\"%.*s\" is a spreadsheet's error, not a name; correct that cell", (int)MIN(length, 80U),
                     text);
    } else if (parser->line > 0 && !valid && is_reformatted_number(text, length)) {
        error_format(error,
                     "\"%.*s\" looks like a serial number that a spreadsheet has rewritten; format the column as "
                     "text, and fill it in again",
                     (int)MIN(length, 80U), text);
    }
    return valid ? client : NULL;
}

/* ---- One name per line ---- */

static bool is_one_of(char c, const char *set) {
    return c != '\0' && strchr(set, c) != NULL;
}

/* Returns `line` without its comment. "pump # lost" ends in a comment, but "Pump #2" and "Pump # 2" do not. */
static struct csv_span strip_comment(struct csv_span line) {
    if (line.start < line.end && is_one_of(*line.start, "#;"))
        return is_failed_formula(line.start, (size_t)(line.end - line.start))
                   ? line
                   : (struct csv_span){line.start, line.start};
    for (const char *c = line.start + 1; c + 1 < line.end; c++)
        if (is_one_of(*c, "#;") && is_one_of(c[-1], " \t") && is_one_of(c[1], " \t"))
            return isdigit((unsigned char)*csv_trim_span((struct csv_span){c + 1, line.end}).start)
                       ? line
                       : (struct csv_span){line.start, c};
    return line;
}

/* Returns the name on `line`, without a comment, or the quotes and trailing empty cells that a spreadsheet may add. */
static struct csv_span extract_name(struct csv_span line) {
    line = csv_trim_span(strip_comment(csv_trim_span(line)));
    while (line.end > line.start && is_one_of(line.end[-1], CSV_SEPARATORS " "))
        line.end--;
    if (line.end - line.start >= 2 && *line.start == '"' && line.end[-1] == '"')
        return csv_trim_span((struct csv_span){line.start + 1, line.end - 1});
    return line;
}

static bool is_heading(const struct list_parser *parser, const char *text, size_t length) {
    return length == strlen(parser->heading) && strncasecmp(text, parser->heading, length) == 0;
}

static bool has_columns(struct csv_span line) {
    while (line.start < line.end && !is_one_of(*line.start, CSV_SEPARATORS))
        line.start++;
    return line.start < line.end;
}

static bool read_lines(struct list_parser *parser, struct error *error) {
    for (struct csv_span line; csv_read_line(&parser->cursor, &line);) {
        parser->line = parser->cursor.line;
        line = extract_name(line);
        size_t length = (size_t)(line.end - line.start);
        if (length == 0 || (parser->column_count > 0 && is_heading(parser, line.start, length)))
            continue;
        if (add_client(parser, line.start, length, error) != NULL)
            continue;
        /* The invalid line may be a title; the heading row below it then gives a more useful error. */
        for (unsigned remaining_lines = parser->column_count == 0 ? LIST_MAX_TITLE_LINES : 0; !has_columns(line);
             remaining_lines--) {
            if (remaining_lines == 0 || parser->names->count > 1 || !csv_read_line(&parser->cursor, &line))
                return false;
            line = extract_name(line);
        }
        parser->line = parser->cursor.line;
        return error_set(error,
                         "\"%.*s\" has several columns; give the column of names the heading \"name\", or give its "
                         "heading with --column",
                         (int)MIN(line.end - line.start, 120), line.start);
    }
    return true;
}

/* ---- A table ---- */

/* Returns how many cells of `row` equal `heading`, and sets `*column` to the last of them, or NO_COLUMN. */
static size_t count_matching_headings(const struct csv_row *row, const char *heading, size_t *column) {
    size_t count = 0;
    *column = NO_COLUMN;
    for (size_t i = 0; i < row->count; i++) {
        if (strcasecmp(row->cells[i], heading) == 0) {
            *column = i;
            count++;
        }
    }
    return count;
}

/* Finds the heading row, stores it in `parser->row`, and moves the cursor past it. Each line is parsed separately,
 * since a title above the table need not be valid CSV. */
static bool find_headings(struct list_parser *parser) {
    struct error ignored_error;
    struct csv_span line;
    for (struct csv_cursor position = parser->cursor;
         position.line < LIST_MAX_TITLE_LINES && position.next < position.end; csv_read_line(&position, &line)) {
        for (const char *separator = CSV_SEPARATORS; *separator != '\0'; separator++) {
            struct csv_cursor after = position;
            if (csv_read_row(&after, *separator, &parser->row, &ignored_error) &&
                count_matching_headings(&parser->row, parser->heading, &parser->name_column) > 0) {
                parser->separator = *separator;
                parser->column_count = parser->row.count;
                parser->line = parser->row.line;
                parser->cursor = after;
                return true;
            }
        }
    }
    return false;
}

static bool parse_key_cell(const struct list_parser *parser, struct named_client *client, struct error *error) {
    const char *key = csv_get_cell(&parser->row, parser->columns[COLUMN_PUBKEY]);
    client->has_key = key[0] != '\0';
    if (!client->has_key)
        return !parser->source->enrolls || parser->columns[COLUMN_PUBKEY] == COLUMN_ABSENT ||
               error_set(error,
                         "the cell is blank; fill it in, or to have a key generated, enrol %s from a list "
                         "without this column",
                         client->name);
    return key_from_hex(key, client->public_key, error) &&
           (!parser->source->enrolls || check_client_public_key(client->public_key, error));
}

static bool parse_row(struct list_parser *parser, struct error *error) {
    const struct csv_row *row = &parser->row;
    const char *name = csv_get_cell(row, parser->name_column),
               *group = csv_get_cell(row, parser->columns[COLUMN_GROUP]);
    bool is_comment = row->count == 1 && row->cells[0][0] == '#' && !is_failed_formula(name, strlen(name));
    if (row->count == 0 || is_comment || is_heading(parser, name, strlen(name)))
        return true;
    if (row->count > parser->column_count)
        return error_set(error,
                         "the row has %zu cells, and there are %zu headings; give every column a heading, and put a "
                         "cell that contains the separator in quotes",
                         row->count, parser->column_count);
    if (name[0] == '\0')
        return error_set(error, "the row has nothing under \"%.60s\"; fill that in, or remove the row",
                         parser->heading);
    struct named_client *client = add_client(parser, name, strlen(name), error);
    if (client == NULL)
        return false;
    if (group[0] != '\0' && !name_parse(group, strlen(group), client->group, error)) {
        error_prefix(error, "group");
        return false;
    }
    if (!parse_key_cell(parser, client, error)) {
        error_prefix(error, "pubkey");
        return false;
    }
    if (parser->source->ignores_rights)
        return true;
    if (!columns_pack_rights(row, parser->columns, !parser->source->literal, &client->rights, error))
        return false;
    return !parser->source->requires_send_to || parser->columns[COLUMN_SEND_TO] == COLUMN_ABSENT ||
           columns_has_send_to(client->rights) ||
           error_set(error, "send-to: the cell is blank; fill it in, or add --send-to NAME or --to-anyone for the "
                            "rows with a blank cell");
}

static bool read_table(struct list_parser *parser, struct error *error) {
    const struct client_list_source *source = parser->source;
    if (count_matching_headings(&parser->row, parser->heading, &parser->name_column) > 1)
        return error_set(error, "two columns are headed \"%.60s\"; rename one", parser->heading);
    if (!columns_find_indexes(&parser->row, parser->name_column, !source->literal && !source->ignores_rights,
                              parser->columns, error))
        return false;
    while (parser->cursor.next < parser->cursor.end) {
        parser->line = parser->cursor.line + 1;
        if (!csv_read_row(&parser->cursor, parser->separator, &parser->row, error) || !parse_row(parser, error))
            return false;
    }
    return true;
}

/* ---- The whole list ---- */

/* Fails if a one-column list has a valid name above the line "name", which could then be either a heading below a title
 * or another client. */
static bool check_title(const struct list_parser *parser, struct csv_cursor position, struct error *error) {
    char name[NAME_BYTES];
    for (struct csv_span line; csv_read_line(&position, &line) && position.line < parser->line;) {
        line = extract_name(line);
        if (line.start < line.end && name_parse(line.start, (size_t)(line.end - line.start), name, error))
            return error_set(error,
                             "this looks like a heading, but \"%s\" on line %u looks like a client; if that is a "
                             "title, add --column name",
                             name, position.line);
    }
    return true;
}

static bool parse_list_text(struct list_parser *parser, const struct textfile *file, bool has_column_option,
                            struct error *error) {
    size_t bom = utf8_get_bom_length(file->text, file->length);
    struct csv_cursor start = parser->cursor = (struct csv_cursor){file->text + bom, file->text + file->length, 0};
    if (strlen(file->text) != file->length)
        return error_set(error, "this is UTF-16, a workbook or binary, not plain text; save it as CSV in UTF-8");
    if (!find_headings(parser))
        return has_column_option ? error_set(error, "no column is headed \"%.60s\"; check --column", parser->heading)
                                 : read_lines(parser, error);
    if (parser->column_count > 1)
        return read_table(parser, error);
    return (has_column_option || check_title(parser, start, error)) && read_lines(parser, error);
}

static int compare_names(const struct named_client *a, const struct named_client *b) {
    int order = strcmp(a->name, b->name);
    return order != 0 ? order : strcmp(a->group, b->group);
}

static int compare_rows(const void *left, const void *right) {
    const struct named_client *a = left, *b = right;
    int order = compare_names(a, b);
    return order != 0 ? order : (a->line > b->line) - (a->line < b->line);
}

/* Fails if two rows of the sorted `names` have the same name and group but other values, and sets *line to the second.
 */
static bool check_duplicate_rows(const struct client_list *names, unsigned *line, struct error *error) {
    for (const struct named_client *row = names->items + 1; row < names->items + names->count; row++) {
        const struct named_client *previous = row - 1;
        if (compare_names(row, previous) != 0)
            continue;
        bool same_key = memcmp(row->public_key, previous->public_key, KEY_BYTES) == 0;
        bool same_rights = row->rights != nullptr && previous->rights != nullptr
                               ? strcmp(row->rights, previous->rights) == 0
                               : row->rights == previous->rights;
        if (!same_key || !same_rights) {
            *line = row->line;
            return error_set(error, "%s has %s on line %u; keep one of the two rows", row->name,
                             same_key ? "other rights" : "another pubkey", previous->line);
        }
    }
    return true;
}

static int compare_keys(const void *left, const void *right) {
    const struct named_client *a = left, *b = right;
    int order = memcmp(a->public_key, b->public_key, KEY_BYTES);
    return order != 0 ? order : (a->line > b->line) - (a->line < b->line);
}

/* Fails if two clients have the same key, and sets *line to the second. Reorders `names`. */
static bool check_unique_keys(struct client_list *names, unsigned *line, struct error *error) {
    qsort(names->items, names->count, sizeof *names->items, compare_keys);
    for (const struct named_client *row = names->items + 1; row < names->items + names->count; row++) {
        if (memcmp(row->public_key, row[-1].public_key, KEY_BYTES) == 0 && compare_names(row, row - 1) != 0) {
            *line = row->line;
            return error_set(error, "%s has the same pubkey as %s on line %u; run throng keygen for each client",
                             row->name, row[-1].name, row[-1].line);
        }
    }
    return true;
}

static bool check_new_clients(struct list_parser *parser, struct error *error) {
    struct client_list *names = parser->names;
    return !parser->source->enrolls || names->count == 0 ||
           ((parser->source->literal ||
             client_list_check_rows(names, parser->column_count > 0, &parser->line, error)) &&
            (!names->items[0].has_key || check_unique_keys(names, &parser->line, error)));
}

/* Replaces `error` if invalid UTF-8 is its probable cause: on the failed line, or anywhere if no heading was found. */
static void report_invalid_utf8(struct list_parser *parser, const struct textfile *file, struct error *error) {
    struct csv_cursor cursor = {file->text, file->text + file->length, 0};
    for (struct csv_span line; csv_read_line(&cursor, &line);) {
        size_t length = (size_t)(line.end - line.start);
        if ((parser->line == 0 || parser->line == cursor.line) && utf8_get_valid_length(line.start, length) < length) {
            parser->line = cursor.line;
            error_format(error, "the line is not valid UTF-8; save the file as CSV in UTF-8");
            return;
        }
    }
}

static bool remove_duplicates(const char *path, struct list_parser *parser, struct error *error) {
    struct client_list *names = parser->names;
    parser->line = 0;
    if (names->count == 0)
        return error_set(error, "it lists no names; write one per line");
    qsort(names->items, names->count, sizeof *names->items, compare_rows);
    if (!check_duplicate_rows(names, &parser->line, error))
        return false;
    struct named_client *last = names->items;
    for (const struct named_client *client = last + 1; client < names->items + names->count; client++) {
        if (compare_names(client, last) != 0)
            *++last = *client;
        else
            free(client->rights);
    }
    size_t unique_count = (size_t)(last + 1 - names->items);
    if (unique_count < names->count)
        cli_print_message("%s: skipping %zu lines that repeat a name; letter case is ignored", path,
                          names->count - unique_count);
    names->count = unique_count;
    return true;
}

static bool read_batch(const struct client_list_source *source, struct list_parser *parser, struct error *error) {
    const char *path = source->batch;
    struct textfile file;
    if (!textfile_read(strcmp(path, "-") == 0 ? "/dev/stdin" : path, LIST_MAX_BYTES, &file, error))
        return false;
    bool ok = parse_list_text(parser, &file, source->column != NULL, error);
    if (!ok && strlen(file.text) == file.length)
        report_invalid_utf8(parser, &file, error);
    textfile_free(&file);
    if (ok && check_new_clients(parser, error) && remove_duplicates(path, parser, error))
        return true;
    if (parser->line > 0)
        error_prefix(error, "%s:%u", path, parser->line);
    else
        error_prefix(error, "%s", path);
    return false;
}

int client_list_read(const struct client_list_source *source, struct client_list *names) {
    const char *argument = source->argument;
    char group[NAME_BYTES];
    struct error error;
    *names = (struct client_list){0};
    if ((argument == NULL) == (source->batch == NULL))
        return cli_report_usage_error("give either a NAME or --batch LIST");
    if (source->column != NULL && (argument != NULL || source->column[0] == '\0'))
        return cli_report_usage_error("--column takes a heading of the list that --batch names");
    if (!parse_name_option("group", source->group, group))
        return CLI_USAGE;
    struct list_parser *parser = calloc(1, sizeof *parser);
    if (parser == nullptr)
        return cli_report_error("out of memory");
    parser->source = source;
    parser->heading = source->column != NULL ? source->column : "name";
    parser->group = group;
    parser->names = names;
    bool ok = argument != NULL ? add_client(parser, argument, strlen(argument), &error) != NULL
                               : read_batch(source, parser, &error);
    free(parser);
    if (ok)
        return CLI_OK;
    client_list_free(names);
    return argument != NULL ? cli_report_usage_error("%s", error.text) : cli_report_error("%s", error.text);
}

void client_list_free(struct client_list *names) {
    for (size_t i = 0; i < names->count; i++)
        free(names->items[i].rights);
    free(names->items);
    *names = (struct client_list){};
}

static int compare_hashes(const void *left, const void *right) {
    const struct hashed_client *a = left, *b = right;
    return (a->hash > b->hash) - (a->hash < b->hash);
}

struct hashed_client *client_list_sort_by_hash(const struct client_list *names) {
    struct hashed_client *sorted = calloc(names->count, sizeof *sorted);
    if (sorted == nullptr)
        return nullptr;
    for (size_t i = 0; i < names->count; i++)
        sorted[i] = (struct hashed_client){name_hash(names->items[i].group, names->items[i].name), &names->items[i]};
    qsort(sorted, names->count, sizeof *sorted, compare_hashes);
    return sorted;
}

bool client_list_prefix_error(const struct client_list_source *source, const struct named_client *client,
                              struct error *error) {
    if (client->line > 0)
        error_prefix(error, "%s:%u", source->batch, client->line);
    return false;
}

bool check_client_public_key(const uint8_t key[KEY_BYTES], struct error *error) {
    static const uint8_t scalar[KEY_BYTES] = {1};
    return crypto_scalarmult((uint8_t[KEY_BYTES]){}, scalar, key) == 0 ||
           error_set(error, "this key is all zeros or another low-order point, which throng keygen never prints; copy "
                            "the client's key again");
}

const char *client_list_describe(const struct named_client *items, size_t count, char text[CLIENT_LIST_TEXT_BYTES]) {
    size_t same_group_count = 1;
    while (same_group_count < count && strcmp(items[same_group_count].group, items[0].group) == 0)
        same_group_count++;
    if (count == 1)
        snprintf(text, CLIENT_LIST_TEXT_BYTES, "%s in group %s", items[0].name, items[0].group);
    else if (same_group_count == count)
        snprintf(text, CLIENT_LIST_TEXT_BYTES, "%zu names in group %s", count, items[0].group);
    else
        snprintf(text, CLIENT_LIST_TEXT_BYTES, "%zu names in several groups", count);
    return text;
}

bool parse_name_option(const char *option, const char *text, char name[NAME_BYTES]) {
    struct error error;
    if (parse_name(text, strlen(text), name, &error))
        return true;
    cli_report_usage_error("--%s: %s", option, error.text);
    return false;
}

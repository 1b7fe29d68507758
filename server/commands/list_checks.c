#include "server/commands/list_checks.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/bytes.h"
#include "common/spelling.h"

#define DIGITS "0123456789"
#define NAME_PUNCTUATION "._-@"

enum {
    MAX_COMPARED_GROUPS = 1000, /* groups are compared pairwise */
    MIN_TYPO_LENGTH = 4,        /* shorter names are too often one edit apart on purpose */
    MIN_TYPO_RATIO = 3,         /* of the intended group's row count to the mistyped one's */
};

/* Each word has a space on both sides. */
static const char identifier_words[] = " deveui eui hostname hostnames iccid id identifier ids imei name names number "
                                       "serial serialno serialnumber serials sn uuid ";
static const char client_words[] = " asset client clients device devices host hosts mac meter meters sensor sensors ";
static const char summary_words[] = " average count grand-total subtotal sum total totals ";

static bool contains_word(const char *words, const char *word, size_t length) {
    char pattern[NAME_BYTES + 2];
    snprintf(pattern, sizeof pattern, " %.*s ", (int)length, word);
    return strstr(words, pattern) != nullptr;
}

bool is_reformatted_number(const char *text, size_t length) {
    char copy[NAME_BYTES], *end;
    snprintf(copy, sizeof copy, "%.*s", (int)MIN(length, sizeof copy), text);
    const char *point = copy + strspn(copy, DIGITS);
    if (point == copy || *point != '.')
        return false;
    (void)strtod(copy, &end);
    return *end == '\0' && (point[1 + strspn(point + 1, "0")] == '\0' || strpbrk(point, "eE") != nullptr);
}

/* A heading has no digit. It names an identifier; or a kind of client, above names that all have digits; or anything,
 * above names that all start with one. */
static bool is_first_row_heading(const struct client_list *names) {
    const char *first = names->items[0].name;
    if (names->count == 1 || strpbrk(first, DIGITS) != nullptr)
        return false;
    for (const char *word = first; *word != '\0'; word += strspn(word, NAME_PUNCTUATION)) {
        size_t length = strcspn(word, NAME_PUNCTUATION);
        if (contains_word(identifier_words, word, length))
            return true;
        word += length;
    }
    bool is_client_word = contains_word(client_words, first, strlen(first));
    for (size_t i = 1; i < names->count; i++) {
        const char *name = names->items[i].name, *digit = strpbrk(name, DIGITS);
        if (digit == nullptr || (!is_client_word && digit != name))
            return false;
    }
    return true;
}

static bool ends_with_punctuation(const char *name) {
    return strchr(NAME_PUNCTUATION, name[strlen(name) - 1]) != nullptr;
}

static bool check_row(const struct named_client *row, struct error *error) {
    if (is_reformatted_number(row->name, strlen(row->name)))
        return error_set(error,
                         "\"%s\" looks like a serial number that a spreadsheet has rewritten; format the column as "
                         "text and fill it in again, or add --literal if that is the name",
                         row->name);
    if (contains_word(summary_words, row->name, strlen(row->name)))
        return error_set(error, "\"%s\" looks like a summary row; remove it, or add --literal if it is a client",
                         row->name);
    if (ends_with_punctuation(row->name))
        return error_set(error, "\"%s\" ends in punctuation; remove that, or add --literal if it is intended",
                         row->name);
    return true;
}

struct group_count {
    const char *name;
    char alphanumerics[NAME_BYTES], digits[NAME_BYTES]; /* those characters of `name`, in order */
    size_t row_count;
    unsigned first_line;
};

static void copy_matching(const char *name, int (*matches)(int), char output[NAME_BYTES]) {
    for (; *name != '\0'; name++)
        if (matches((unsigned char)*name))
            *output++ = *name;
    *output = '\0';
}

/* Fills `groups` with the first MAX_COMPARED_GROUPS distinct groups, and returns their count. */
static size_t count_groups(const struct client_list *names, struct group_count *groups) {
    size_t group_count = 0;
    for (const struct named_client *row = names->items; row < names->items + names->count; row++) {
        size_t index = 0;
        while (index < group_count && strcmp(groups[index].name, row->group) != 0)
            index++;
        if (index == MAX_COMPARED_GROUPS)
            break;
        if (index == group_count) {
            groups[group_count++] = (struct group_count){.name = row->group, .first_line = row->line};
            copy_matching(row->group, isalnum, groups[index].alphanumerics);
            copy_matching(row->group, isdigit, groups[index].digits);
        }
        groups[index].row_count++;
    }
    return group_count;
}

/* Groups that differ in their digits or only in their last letter, such as site-2 or plant-b, are a series. */
static bool is_typo_of(const struct group_count *group, const struct group_count *intended) {
    size_t length = strlen(intended->name);
    if (group == intended || strcmp(group->digits, intended->digits) != 0)
        return false;
    if (strcmp(group->alphanumerics, intended->alphanumerics) == 0) {
        if (ends_with_punctuation(group->name) != ends_with_punctuation(intended->name))
            return ends_with_punctuation(group->name);
        return group->row_count < intended->row_count || (group->row_count == intended->row_count && group > intended);
    }
    bool is_series = strlen(group->name) == length && strncmp(group->name, intended->name, length - 1) == 0;
    return !is_series && length >= MIN_TYPO_LENGTH && MIN_TYPO_RATIO * group->row_count <= intended->row_count &&
           spelling_get_distance(group->name, intended->name) == 1;
}

static bool check_groups(const struct client_list *names, unsigned *line, struct error *error) {
    struct group_count *groups = calloc(MAX_COMPARED_GROUPS, sizeof *groups);
    if (groups == nullptr)
        return error_set(error, "out of memory");
    const struct group_count *end = groups + count_groups(names, groups);
    bool valid = true;
    for (const struct group_count *group = groups; valid && group < end; group++) {
        *line = group->first_line;
        for (const struct group_count *other = groups; valid && other < end; other++)
            valid = !is_typo_of(group, other) ||
                    error_set(error,
                              "the group \"%s\" looks like a typo of \"%s\" on line %u; correct it, or add --literal "
                              "if they are two groups",
                              group->name, other->name, other->first_line);
    }
    free(groups);
    return valid;
}

bool client_list_check_rows(const struct client_list *names, bool has_heading, unsigned *line, struct error *error) {
    *line = names->items[0].line;
    if (!has_heading && is_first_row_heading(names))
        return error_set(error, "\"%s\" looks like a heading; add --column %s if it is, or --literal if it is a client",
                         names->items[0].name, names->items[0].name);
    for (const struct named_client *row = names->items; row < names->items + names->count; row++) {
        *line = row->line;
        if (!check_row(row, error))
            return false;
    }
    return check_groups(names, line, error);
}

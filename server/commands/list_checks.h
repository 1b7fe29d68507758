/* Detects rows of an enrolment list that are valid but probably unintended. --literal skips these checks. */
#ifndef THRONG_SERVER_COMMANDS_LIST_CHECKS_H
#define THRONG_SERVER_COMMANDS_LIST_CHECKS_H

#include "server/commands/client_list.h"

/* Returns whether the `length` bytes at `text` are a number as a spreadsheet rewrites it: 10017.0 or 1.23457E+12. */
bool is_reformatted_number(const char *text, size_t length);

/* Fails on a rewritten number, a summary row, a mistyped group, and unless `has_heading`, a first row that looks like a
 * heading. `names` is in file order and not empty. On failure, *line is the line of the row. */
bool client_list_check_rows(const struct client_list *names, bool has_heading, unsigned *line, struct error *error);

#endif

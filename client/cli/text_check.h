/* Incremental check that input is text: UTF-8 whose only characters below space are BEL to CR, and ESC. */
#ifndef THRONG_CLIENT_CLI_TEXT_CHECK_H
#define THRONG_CLIENT_CLI_TEXT_CHECK_H

#include <stddef.h>
#include <stdint.h>

/* Checks the `length` bytes at `bytes`, which start at `*offset` in the input, and advances `*offset` past the valid
 * ones. Returns false if they are not text. Unless `is_last`, a truncated character at the end is left unchecked. */
bool text_check_chunk(const char *bytes, size_t length, bool is_last, uint64_t *offset);

/* Checks `fd` from its file position to its end, without moving that position. Returns false, and sets `*offset` to the
 * first invalid byte, if it is a regular file that is not text. Returns true for other files, and after a read error.
 */
bool text_check_file(int fd, uint64_t *offset);

#endif

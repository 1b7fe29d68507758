/* UTF-8 decoding (RFC 3629), for code that validates or escapes users' text. */
#ifndef THRONG_COMMON_UTF8_H
#define THRONG_COMMON_UTF8_H

#include <stddef.h>
#include <stdint.h>

/* Decodes the first character of the `length` bytes at `text` into *code_point. Returns its length in bytes, or 0 if
 * `length` is 0 or the sequence is truncated, overlong, a surrogate or above U+10FFFF. */
size_t utf8_decode(const void *text, size_t length, uint32_t *code_point);

/* Whether `code_point` is a C0 or C1 control character, or DEL. */
static inline bool utf8_is_control(uint32_t code_point) {
    return code_point < 0x20 || (code_point >= 0x7f && code_point < 0xa0);
}

/* Returns the length of the longest prefix of the `length` bytes at `text` that is valid UTF-8. */
size_t utf8_get_valid_length(const char *text, size_t length);

/* Replaces with '?' each byte of the NUL-terminated `text` that is invalid UTF-8 or part of a control character. */
void utf8_sanitize(char *text);

/* Returns 3 if the `length` bytes at `text` start with a byte order mark, and otherwise 0. */
size_t utf8_get_bom_length(const char *text, size_t length);

#endif

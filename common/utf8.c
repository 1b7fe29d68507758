#include "common/utf8.h"

#include <string.h>

size_t utf8_decode(const void *text, size_t length, uint32_t *code_point) {
    static constexpr uint32_t min_code_point[] = {0, 0, 0x80, 0x800, 0x10000}; /* by sequence length */
    const uint8_t *bytes = text;
    if (length == 0)
        return 0;
    uint8_t lead = bytes[0];
    size_t size = lead < 0x80 ? 1 : lead < 0xc0 || lead > 0xf7 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    if (size == 0 || size > length)
        return 0;
    uint32_t value = size == 1 ? lead : lead & 0x7fU >> size;
    for (size_t i = 1; i < size; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        value = value << 6 | (bytes[i] & 0x3fU);
    }
    *code_point = value;
    bool is_surrogate = value >= 0xd800 && value <= 0xdfff;
    return value < min_code_point[size] || is_surrogate || value > 0x10ffff ? 0 : size;
}

size_t utf8_get_valid_length(const char *text, size_t length) {
    size_t offset = 0;
    for (size_t size = 1; offset < length && size > 0; offset += size)
        size = (unsigned char)text[offset] < 0x80 ? 1 : utf8_decode(text + offset, length - offset, &(uint32_t){});
    return offset;
}

void utf8_sanitize(char *text) {
    for (char *end = text + strlen(text); text < end;) {
        uint32_t code_point;
        size_t size = utf8_decode(text, (size_t)(end - text), &code_point);
        if (size == 0 || utf8_is_control(code_point))
            *text++ = '?';
        else
            text += size;
    }
}

size_t utf8_get_bom_length(const char *text, size_t length) {
    return length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

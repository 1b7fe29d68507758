#include "proto/wire/name.h"

#include <sodium.h>

#include "common/bytes.h"

static bool is_letter_or_digit(uint8_t c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9');
}

static bool is_punctuation(uint8_t c) {
    return c == '.' || c == '_' || c == '-' || c == '@';
}

bool name_from_wire(const uint8_t *bytes, size_t length, char name[NAME_BYTES]) {
    if (length == 0 || length > NAME_MAX_LENGTH)
        return false;
    memcpy(name, bytes, length);
    name[length] = '\0';
    for (size_t i = 0; i < length; i++)
        if (!is_letter_or_digit(bytes[i]) && (i == 0 || !is_punctuation(bytes[i])))
            return false;
    return true;
}

bool name_parse(const char *text, size_t length, char name[NAME_BYTES], struct error *error) {
    uint8_t lower_case[NAME_MAX_LENGTH];
    for (size_t i = 0; i < MIN(length, sizeof lower_case); i++)
        lower_case[i] = (uint8_t)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i]);
    return name_from_wire(lower_case, length, name) ||
           error_set(error,
                     "\"%.*s\" is not a valid name; use 1 to %d ASCII letters, digits and . _ - @, starting with a "
                     "letter or digit",
                     (int)MIN(length, 80U), text, NAME_MAX_LENGTH);
}

uint64_t name_hash(const char *group, const char *name) {
    crypto_generichash_state state;
    uint8_t hash[16];
    crypto_generichash_init(&state, NULL, 0, sizeof hash);
    crypto_generichash_update(&state, (const uint8_t *)group, strlen(group) + 1);
    crypto_generichash_update(&state, (const uint8_t *)name, strlen(name));
    crypto_generichash_final(&state, hash, sizeof hash);
    return load_be64(hash);
}

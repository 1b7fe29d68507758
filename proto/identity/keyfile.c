#include "proto/identity/keyfile.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/textfile.h"
#include "common/units.h"

enum { KEYFILE_MAX_BYTES = 16384 };

static const char *const type_names[] = {[KEY_CLIENT] = "client",
                                         [KEY_RELAY] = "relay",
                                         [KEY_AUTHORITY] = "authority",
                                         [KEY_STORE] = "store",
                                         [KEY_BACKPLANE] = "backplane"};

void keypair_derive_public(enum key_type type, struct keypair *pair) {
    memset(pair->public, 0, KEY_BYTES);
    if (type == KEY_AUTHORITY) {
        uint8_t expanded[crypto_sign_SECRETKEYBYTES];
        crypto_sign_seed_keypair(pair->public, expanded, pair->secret);
        sodium_memzero(expanded, sizeof expanded);
    } else if (type == KEY_CLIENT || type == KEY_RELAY) {
        crypto_scalarmult_base(pair->public, pair->secret);
    }
}

void keypair_generate(enum key_type type, struct keypair *pair) {
    randombytes_buf(pair->secret, KEY_BYTES);
    keypair_derive_public(type, pair);
}

bool key_from_hex(const char *text, uint8_t key[KEY_BYTES], struct error *error) {
    return (strlen(text) == KEY_HEX_BYTES - 1 &&
            sodium_hex2bin(key, KEY_BYTES, text, KEY_HEX_BYTES - 1, NULL, NULL, NULL) == 0) ||
           error_set(error, "a key must be exactly %d hex digits; copy the complete key again", KEY_HEX_BYTES - 1);
}

const char *key_to_hex(const uint8_t key[KEY_BYTES], char text[KEY_HEX_BYTES]) {
    return sodium_bin2hex(text, KEY_HEX_BYTES, key, KEY_BYTES);
}

bool keyfile_append_hex(const char *hex, uint8_t *bytes, size_t capacity, size_t *length) {
    size_t added;
    if (sodium_hex2bin(bytes + *length, capacity - *length, hex, strlen(hex), NULL, &added, NULL) != 0)
        return false;
    *length += added;
    return true;
}

bool keyfile_check_format(const char *value, unsigned supported, struct error *error) {
    uint64_t format;
    if (!units_parse(UNIT_COUNT, value, 1, UINT64_MAX, &format, error))
        return value[0] == '\0'
                   ? error_set(error, "format is empty; set it to %u", supported)
                   : error_set(error, "format \"%.20s\" is not a version number; set it to %u", value, supported);
    return format <= supported ||
           error_set(error, "this version reads format %u, not \"%.20s\"; upgrade throng", supported, value);
}

bool keyfile_parse_setting(struct keyfile_parser *parser, const char *key, const char *value, struct error *error) {
    if (strcmp(key, "format") == 0)
        return keyfile_check_format(value, KEYFILE_FORMAT, error);
    if (strcmp(key, "type") == 0)
        return strcasecmp(value, type_names[parser->type]) == 0 ||
               error_set(error, "this key's type is \"%.20s\"; name a key of type %s", value, type_names[parser->type]);
    if (strcmp(key, "secret") != 0)
        return error_set(error, "unknown setting \"%.20s\" in [key]; expected format, type or secret", key);
    if (parser->has_secret)
        return error_set(error, "duplicate \"secret\" setting; keep only one");
    parser->has_secret = key_from_hex(value, parser->pair->secret, error);
    keypair_derive_public(parser->type, parser->pair);
    return parser->has_secret;
}

static bool on_setting(void *parser, const char *section, const char *key, const char *value, struct error *error) {
    if (strcmp(section, "key") != 0)
        return error_set(error, "this is not a key file, which has only a [key] section");
    return keyfile_parse_setting(parser, key, value, error);
}

bool keyfile_read(const char *path, enum key_type type, struct keypair *pair, struct error *error) {
    struct textfile file;
    if (!textfile_read(path, KEYFILE_MAX_BYTES, &file, error))
        return false;
    struct keyfile_parser parser = {.type = type, .pair = pair};
    bool parsed = textfile_parse_settings(path, file.text, file.length, on_setting, &parser, error) &&
                  (parser.has_secret || error_set(error, "%s holds no secret; restore it from a backup", path));
    textfile_free(&file);
    if (!parsed)
        sodium_memzero(pair, sizeof *pair);
    return parsed;
}

size_t keyfile_format(enum key_type type, const struct keypair *pair, char text[KEYFILE_TEXT_MAX]) {
    char hex[KEY_HEX_BYTES];
    int length =
        snprintf(text, KEYFILE_TEXT_MAX, "# A secret throng key.\n[key]\nformat = %d\ntype = %s\nsecret = %s\n",
                 KEYFILE_FORMAT, type_names[type], key_to_hex(pair->secret, hex));
    sodium_memzero(hex, sizeof hex);
    return (size_t)length;
}

bool keyfile_create(const char *path, enum key_type type, const struct keypair *pair, struct error *error) {
    char text[KEYFILE_TEXT_MAX];
    bool written = textfile_write(path, text, keyfile_format(type, pair, text), 0600, TEXTFILE_CREATE, error);
    sodium_memzero(text, sizeof text);
    return written;
}

/* Long-term keys and their text file format. */
#ifndef THRONG_PROTO_IDENTITY_KEYFILE_H
#define THRONG_PROTO_IDENTITY_KEYFILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

enum { KEY_BYTES = 32, KEY_HEX_BYTES = 2 * KEY_BYTES + 1, KEYFILE_FORMAT = 1, KEYFILE_TEXT_MAX = 256 };

enum key_type {
    KEY_CLIENT,    /* X25519 */
    KEY_RELAY,     /* X25519 */
    KEY_AUTHORITY, /* Ed25519; the secret is its seed */
    KEY_STORE,     /* symmetric: no public key */
    KEY_BACKPLANE, /* symmetric */
};

/* The owner must wipe it. */
struct keypair {
    uint8_t secret[KEY_BYTES];
    uint8_t public[KEY_BYTES];
};

/* Generates a random key of `type` into `pair`. */
void keypair_generate(enum key_type type, struct keypair *pair);

/* Derives `pair->public` from `pair->secret`. It is zero for symmetric key types. */
void keypair_derive_public(enum key_type type, struct keypair *pair);

/* Decodes exactly 64 hex digits. `error` never quotes `text`, which may be a secret. */
bool key_from_hex(const char *text, uint8_t key[KEY_BYTES], struct error *error);

/* Encodes `key` as hex into `text`, and returns `text`. */
const char *key_to_hex(const uint8_t key[KEY_BYTES], char text[KEY_HEX_BYTES]);

/* Reads the key file at `path`, which must be of `type`. On a parse error, wipes `pair`. */
bool keyfile_read(const char *path, enum key_type type, struct keypair *pair, struct error *error);

/* Creates a key file at `path` with mode 0600. Fails if it already exists. */
bool keyfile_create(const char *path, enum key_type type, const struct keypair *pair, struct error *error);

/* Formats the [key] section of a key file or profile into `text`, and returns its length. */
size_t keyfile_format(enum key_type type, const struct keypair *pair, char text[KEYFILE_TEXT_MAX]);

/* Parser state for a [key] section. */
struct keyfile_parser {
    enum key_type type;
    struct keypair *pair;
    bool has_secret;
};

/* Parses one `key` = `value` line of a [key] section, in a key file or a profile. */
bool keyfile_parse_setting(struct keyfile_parser *parser, const char *key, const char *value, struct error *error);

/* Decodes one line of a multi-line hex value to `bytes + *length`, and advances `*length`. Returns false if `hex` is
 * invalid or the total would exceed `capacity`. */
bool keyfile_append_hex(const char *hex, uint8_t *bytes, size_t capacity, size_t *length);

/* Checks that `value`, from a file's "format" line, is between 1 and `supported`. */
bool keyfile_check_format(const char *value, unsigned supported, struct error *error);

#endif

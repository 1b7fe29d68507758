#include "server/config/trust.h"

#include <sodium.h>
#include <string.h>

#include "server/base/directory.h"
#include "server/base/listfile.h"

enum { TRUST_MAX_BYTES = 65536 };

static bool parse_key_line(void *opaque, const char *line, struct error *error) {
    struct authorities *list = opaque;
    if (list->count == CREDENTIAL_MAX_AUTHORITIES)
        return error_set(error, "the list can hold at most %d keys; remove one", CREDENTIAL_MAX_AUTHORITIES);
    return key_from_hex(line, list->keys[list->count++], error);
}

bool trust_read_key_list(const char *path, struct authorities *list, struct error *error) {
    list->count = 0;
    return listfile_read(path, TRUST_MAX_BYTES, parse_key_line, list, error) &&
           (list->count > 0 || error_set(error, "%s lists no key; restore it from a backup", path));
}

static void print_key(FILE *out, const void *key) {
    char hex[KEY_HEX_BYTES];
    fprintf(out, "%s\n", key_to_hex(key, hex));
}

static void print_keys(FILE *out, const void *opaque) {
    const struct authorities *list = opaque;
    for (size_t i = 0; i < list->count; i++)
        print_key(out, list->keys[i]);
}

bool trust_read_authorities(const char *directory, struct authorities *authorities, struct error *error) {
    return trust_read_key_list(directory_join_path(directory, DIRECTORY_AUTHORITIES).text, authorities, error);
}

bool trust_write_authorities(const char *directory, const struct authorities *authorities, struct error *error) {
    return listfile_write(directory_join_path(directory, DIRECTORY_AUTHORITIES).text,
                          "The public keys whose credentials this relay accepts, the current one first.", print_keys,
                          authorities, error);
}

bool trust_read_relay_public_key(const char *directory, uint8_t key[KEY_BYTES], struct error *error) {
    struct path secret_path = directory_join_path(directory, DIRECTORY_RELAY_KEY),
                public_path = directory_join_path(directory, DIRECTORY_RELAY_PUBLIC);
    if (!path_exists(secret_path.text) && path_exists(public_path.text)) {
        struct authorities list;
        if (!trust_read_key_list(public_path.text, &list, error))
            return false;
        memcpy(key, list.keys[0], KEY_BYTES);
        return true;
    }
    struct keypair keypair;
    if (!keyfile_read(secret_path.text, KEY_RELAY, &keypair, error))
        return false;
    memcpy(key, keypair.public, KEY_BYTES);
    sodium_memzero(&keypair, sizeof keypair);
    return true;
}

bool trust_write_relay_public_key(const char *directory, const uint8_t key[KEY_BYTES], struct error *error) {
    return listfile_write(directory_join_path(directory, DIRECTORY_RELAY_PUBLIC).text,
                          "The public half of relay.key, for enrolling on another machine.", print_key, key, error);
}

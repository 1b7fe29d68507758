/* Version and status strings, profiles, key generation and address parsing. */
#include "client/lib/profile/profile.h"

#include <assert.h>
#include <ctype.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/connection/module.h"
#include "common/textfile.h"

static_assert((int)THRONG_ERROR_TEXT == ERROR_TEXT_MAX && (int)THRONG_PUBLIC_KEY_TEXT == KEY_HEX_BYTES &&
                  (int)THRONG_MAX_PAYLOAD == MESSAGE_MAX_PAYLOAD,
              "throng.h must match these internal constants");

const char *throng_version(void) {
    return THRONG_BUILD_VERSION;
}

const char *throng_status_text(enum throng_status status) {
    static const char *const texts[] = {
        [THRONG_OK] = "done",
        [THRONG_ERR_AGAIN] = "the queue is full; try again later",
        [THRONG_ERR_NOMEM] = "out of memory or file descriptors",
        [THRONG_ERR_INVALID] = "an argument or a file is not valid, or the call is not valid for this client",
        [THRONG_ERR_TOO_LARGE] = "too large",
        [THRONG_ERR_CLOSED] = "the client is closed, or that port of the gateway is not open (see throng_open_ports)",
        [THRONG_ERR_NETWORK] = "the relay cannot be reached",
        [THRONG_ERR_REFUSED] = "refused",
        [THRONG_ERR_OFFLINE] = "the peer is offline",
        [THRONG_ERR_TIMEOUT] = "timed out",
        [THRONG_ERR_MISSING] = "no such key",
        [THRONG_ERR_RESET] = "the stream was reset",
    };
    return (size_t)status < COUNT_OF(texts) ? texts[status] : "an unknown status";
}

enum throng_status client_return_error(enum throng_status status, const struct error *cause, struct throng_error *out) {
    if (out != NULL)
        snprintf(out->text, sizeof out->text, "%s", cause->text);
    return status;
}

static bool init_sodium(struct error *error) {
    return sodium_init() >= 0 || error_set(error, "libsodium could not start; check the system's random source");
}

static enum throng_status parse_profile(const char *source_name, const char *text, size_t length, const char *key_path,
                                        struct throng_profile **out, struct throng_error *error) {
    struct error cause = {"out of memory"};
    struct throng_profile *new_profile = malloc(sizeof *new_profile);
    if (new_profile == NULL)
        return client_return_error(THRONG_ERR_NOMEM, &cause, error);
    if (!init_sodium(&cause) || !profile_parse(source_name, text, length, &new_profile->profile, &cause) ||
        !profile_load_key(&new_profile->profile, source_name, key_path, &cause)) {
        throng_profile_free(new_profile);
        return client_return_error(THRONG_ERR_INVALID, &cause, error);
    }
    *out = new_profile;
    return THRONG_OK;
}

enum throng_status throng_profile_load(const char *path, const char *key_path, struct throng_profile **profile,
                                       struct throng_error *error) {
    struct textfile file;
    struct error cause;
    if (!textfile_read(path, PROFILE_FILE_MAX, &file, &cause))
        return client_return_error(THRONG_ERR_INVALID, &cause, error);
    enum throng_status status = parse_profile(path, file.text, file.length, key_path, profile, error);
    textfile_free(&file);
    return status;
}

enum throng_status throng_profile_parse(const char *text, size_t length, struct throng_profile **profile,
                                        struct throng_error *error) {
    return parse_profile("the profile", text, length, NULL, profile, error);
}

void throng_profile_free(struct throng_profile *profile) {
    if (profile != NULL)
        sodium_memzero(profile, sizeof *profile);
    free(profile);
}

enum throng_status throng_keygen(const char *path, char public_key[THRONG_PUBLIC_KEY_TEXT],
                                 struct throng_error *error) {
    struct error cause;
    struct keypair keypair;
    if (!init_sodium(&cause))
        return client_return_error(THRONG_ERR_INVALID, &cause, error);
    keypair_generate(KEY_CLIENT, &keypair);
    key_to_hex(keypair.public, public_key);
    bool written = keyfile_create(path, KEY_CLIENT, &keypair, &cause);
    sodium_memzero(&keypair, sizeof keypair);
    return written ? THRONG_OK : client_return_error(THRONG_ERR_INVALID, &cause, error);
}

bool address_split(const char *text, char name[NAME_BYTES], uint32_t *port, struct error *error) {
    const char *colon = strchrnul(text, ':');
    *port = 0;
    if (!name_parse(text, (size_t)(colon - text), name, error))
        return false;
    if (*colon == '\0')
        return true;
    char *end;
    unsigned long long number = strtoull(colon + 1, &end, 10);
    if (!isdigit((unsigned char)colon[1]) || *end != '\0' || number > UINT32_MAX)
        return error_set(error, "\"%.80s\" has no usable port; write NAME or NAME:PORT, with a port from 0 to %u", text,
                         UINT32_MAX);
    *port = (uint32_t)number;
    return true;
}

enum throng_status throng_address_parse(const struct throng *client, const char *text, struct throng_address *address,
                                        struct throng_error *error) {
    char name[NAME_BYTES];
    uint32_t port;
    struct error cause;
    if (!address_split(text, name, &port, &cause))
        return client_return_error(THRONG_ERR_INVALID, &cause, error);
    *address = (struct throng_address){name_hash(client_get_profile(client)->credential.group, name), port};
    return THRONG_OK;
}

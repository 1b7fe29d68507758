#include "client/lib/profile/state_file.h"

#include <sodium.h>
#include <stdio.h>

#include "common/textfile.h"

enum { STATE_FORMAT = 1, STATE_TEXT_MAX = 16384, STATE_FILE_MAX = 65536 };

struct state_parser {
    struct saved_state state;
    bool has_format, has_secret, ticket_corrupt;
};

void state_file_init(const struct profile *profile, struct saved_state *state) {
    memset(state, 0, sizeof *state);
    crypto_generichash(state->credential_hash, sizeof state->credential_hash, profile->signed_credential.bytes,
                       profile->signed_credential.length, NULL, 0);
}

/* [state] must come first. After it, unknown sections and settings are ignored, for forward compatibility. */
static bool parse_setting(void *opaque, const char *section, const char *key, const char *value, struct error *error) {
    struct state_parser *parser = opaque;
    struct ticket *ticket = &parser->state.ticket;
    struct error unused;
    if (strcmp(section, "state") == 0 && strcmp(key, "format") == 0)
        return parser->has_format = keyfile_check_format(value, STATE_FORMAT, error);
    if (strcmp(section, "state") == 0 && strcmp(key, "owner") == 0)
        key_from_hex(value, parser->state.credential_hash, &unused);
    else if (strcmp(section, "ticket") == 0 && strcmp(key, "secret") == 0)
        parser->has_secret = key_from_hex(value, ticket->secret, &unused);
    else if (strcmp(section, "ticket") == 0 && strcmp(key, "ticket") == 0)
        parser->ticket_corrupt |= !keyfile_append_hex(value, ticket->bytes, sizeof ticket->bytes, &ticket->length);
    return parser->has_format || strcmp(section, "state") == 0 ||
           error_set(error, "this is not a state file; name another path, which throng will create");
}

bool state_file_read(const char *path, struct saved_state *state, struct error *error) {
    struct textfile file;
    if (!textfile_read(path, STATE_FILE_MAX, &file, error))
        return false;
    struct state_parser parser = {0};
    bool parsed = textfile_parse_settings(path, file.text, file.length, parse_setting, &parser, error) &&
                  (parser.has_format || file.length == 0 ||
                   error_set(error, "%s is not a state file; name another path, which throng will create", path));
    if (parser.ticket_corrupt || !parser.has_secret)
        parser.state.ticket.length = 0;
    const char *profile =
        strstr(file.text, "[profile]"); /* The last section. A parse error leaves the profile empty. */
    if (parsed && profile != NULL)
        profile_parse(path, profile, strlen(profile), &parser.state.renewed, &(struct error){0});
    if (parsed && memcmp(parser.state.credential_hash, state->credential_hash, sizeof state->credential_hash) == 0)
        *state = parser.state;
    sodium_memzero(&parser, sizeof parser);
    textfile_free(&file);
    return parsed;
}

/* Appends `bytes` at `end` as "`key` = HEX" lines of up to KEY_BYTES bytes each. Returns the new end. */
static char *append_hex(char *end, const char *key, const uint8_t *bytes, size_t length) {
    for (size_t offset = 0; offset < length; offset += KEY_BYTES) {
        end += sprintf(end, "%s = ", key);
        end += strlen(sodium_bin2hex(end, KEY_HEX_BYTES, bytes + offset, MIN(length - offset, (size_t)KEY_BYTES)));
        *end++ = '\n';
    }
    return end;
}

bool state_file_write(const char *path, const struct saved_state *state, struct error *error) {
    char text[STATE_TEXT_MAX], *end = text;
    end += sprintf(end,
                   "# What a throng client keeps between runs. It is as secret as the profile.\n[state]\nformat = %d\n",
                   STATE_FORMAT);
    end = append_hex(end, "owner", state->credential_hash, sizeof state->credential_hash);
    if (state->ticket.length > 0) {
        end = append_hex(stpcpy(end, "\n[ticket]\n"), "secret", state->ticket.secret, KEY_BYTES);
        end = append_hex(end, "ticket", state->ticket.bytes, state->ticket.length);
    }
    if (state->renewed.relay_count > 0) {
        *end++ = '\n';
        end += profile_format(&state->renewed, end);
    }
    bool written = textfile_write(path, text, (size_t)(end - text), 0600, TEXTFILE_REPLACE, error);
    sodium_memzero(text, sizeof text);
    return written;
}

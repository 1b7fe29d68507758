#include "server/identity/ticket_file.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/textfile.h"
#include "server/base/directory.h"
#include "server/base/log.h"

enum { FORMAT = 1, TEXT_MAX_BYTES = 8192, FILE_MAX_BYTES = 65536, ROTATION_BYTES = 8, RETRY_DELAY_US = 10000000 };

/* Accumulates the file's hex values, whose concatenation is the output of ticket_keys_pack. */
struct key_buffer {
    uint8_t bytes[TICKET_KEYS_MAX_BYTES];
    size_t length;
};

static bool on_setting(void *opaque, const char *section, const char *key, const char *value, struct error *error) {
    struct key_buffer *buffer = opaque;
    if (strcmp(section, "tickets") == 0 && strcmp(key, "format") == 0)
        return keyfile_check_format(value, FORMAT, error);
    return keyfile_append_hex(value, buffer->bytes, sizeof buffer->bytes, &buffer->length) ||
           error_set(error, "invalid ticket key");
}

/* Reads ticket.keys into `keys`. Leaves `keys` empty on failure, and if the file is missing, which is not an error. */
static bool read_keys(const char *directory, struct ticket_keys *keys, struct error *error) {
    struct path path = directory_get_state_path(directory, DIRECTORY_TICKET_KEYS);
    struct textfile file;
    *keys = (struct ticket_keys){0};
    if (!path_exists(path.text))
        return true;
    if (!textfile_read(path.text, FILE_MAX_BYTES, &file, error))
        return false;
    struct key_buffer buffer = {0};
    bool is_valid =
        textfile_parse_settings(path.text, file.text, file.length, on_setting, &buffer, error) &&
        (ticket_keys_unpack(buffer.bytes, buffer.length, keys) || error_set(error, "%s is truncated", path.text));
    sodium_memzero(&buffer, sizeof buffer);
    textfile_free(&file);
    return is_valid;
}

static char *append_hex_line(char *end, const char *key, const uint8_t *bytes, size_t length) {
    end += sprintf(end, "%s = ", key);
    end += strlen(sodium_bin2hex(end, 2 * length + 1, bytes, length));
    return stpcpy(end, "\n");
}

/* Writes `keys` to ticket.keys, or deletes the file if `keys` is empty. */
static bool write_keys(const char *directory, const struct ticket_keys *keys, struct error *error) {
    struct path path = directory_get_state_path(directory, DIRECTORY_TICKET_KEYS);
    if (keys->count == 0)
        return !path_exists(path.text) || unlink(path.text) == 0 ||
               error_set(error, "cannot remove %s: %s", path.text, strerror(errno));
    uint8_t bytes[TICKET_KEYS_MAX_BYTES];
    char text[TEXT_MAX_BYTES], *end = text;
    size_t length = ticket_keys_pack(keys, bytes);
    end += sprintf(end, "# Secret keys that seal tickets. Do not edit, and do not back up.\n[tickets]\nformat = %d\n",
                   FORMAT);
    end = append_hex_line(end, "rotation", bytes, ROTATION_BYTES);
    for (size_t offset = ROTATION_BYTES; offset < length; offset += TICKET_CHAIN_BYTES)
        end = append_hex_line(end, "chain", bytes + offset, TICKET_CHAIN_BYTES);
    bool written = textfile_write(path.text, text, (size_t)(end - text), 0600, TEXTFILE_REPLACE, error);
    sodium_memzero(bytes, sizeof bytes);
    sodium_memzero(text, sizeof text);
    return written;
}

/* Saves the node's keys, unless a command holds the directory lock. Rereads and merges the file under that lock, to
 * avoid overwriting a rotation that a command has just made. */
static void save_keys(struct ticket_file *file) {
    int lock_fd = directory_try_write_lock(directory_get_state_directory(file->directory));
    if (lock_fd < 0)
        return;
    struct ticket_keys keys;
    struct error error;
    if (read_keys(file->directory, &keys, &error))
        tickets_merge(file->tickets, &keys, clock_wall_us());
    uint32_t version = tickets_copy_keys(file->tickets, &keys);
    if (write_keys(file->directory, &keys, &error)) {
        file->saved_version = version;
    } else {
        file->retry_at_us = clock_wall_us() + RETRY_DELAY_US;
        if (!file->warned)
            log_message(LOG_LEVEL_WARNING, "%s; tickets may not survive a restart, and old keys are not erased",
                        error.text);
    }
    file->warned = file->saved_version != version;
    sodium_memzero(&keys, sizeof keys);
    close(lock_fd);
}

void ticket_file_load(struct ticket_file *file, bool enabled) {
    struct ticket_keys keys;
    struct error error;
    if (!read_keys(file->directory, &keys, &error) && enabled)
        log_message(LOG_LEVEL_WARNING, "%s; replacing the file, so clients with tickets may need a full handshake",
                    error.text);
    tickets_set_enabled(file->tickets, enabled, &keys, clock_wall_us());
    sodium_memzero(&keys, sizeof keys);
    file->saved_version = file->tickets->version - 1;
    save_keys(file);
}

void ticket_file_maintain(struct ticket_file *file) {
    uint64_t now_us = clock_wall_us();
    tickets_merge(file->tickets, NULL, now_us);
    if (file->saved_version != file->tickets->version && file->retry_at_us - now_us > RETRY_DELAY_US)
        save_keys(file);
}

bool ticket_file_rotate(const char *directory, struct error *error) {
    struct ticket_keys keys;
    read_keys(directory, &keys, error); /* only for `rotation_us`, in case this host's clock is behind */
    ticket_keys_rotate(&keys, clock_wall_us());
    bool written = write_keys(directory, &keys, error);
    sodium_memzero(&keys, sizeof keys);
    return written;
}

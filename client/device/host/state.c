#include "client/device/host/state.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/textfile.h"

static const uint8_t magic[16] = "throng device\0\1";

bool device_state_read(const char *path, struct device_state *state, struct error *error) {
    memset(state, 0, sizeof *state);
    memcpy(state->magic, magic, sizeof magic);
    if (path == NULL || (access(path, F_OK) != 0 && errno == ENOENT))
        return true;
    struct textfile file;
    if (!textfile_read(path, sizeof *state, &file, error))
        return false;
    bool is_state_file =
        file.length == 0 || (file.length >= sizeof magic && memcmp(file.text, magic, sizeof magic) == 0);
    if (is_state_file)
        memcpy(state, file.text, file.length);
    textfile_free(&file);
    return is_state_file ||
           error_set(error, "%s is not a state file of this version of throng-device; name another path", path);
}

bool device_state_write(const char *path, const struct device_state *state, struct error *error) {
    return path == NULL || textfile_write(path, (const char *)state, sizeof *state, 0600, TEXTFILE_REPLACE, error);
}

#include "server/base/password.h"

#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

#include "common/textfile.h"
#include "common/utf8.h"

struct path resolve_setting_path(const char *directory, const char *path) {
    return path[0] == '/' ? directory_join_path("", path + 1) : directory_join_path(directory, path);
}

bool password_read(const char *directory, const char *path, struct password *password, struct error *error) {
    static const char whitespace[] = " \t\r\n";
    struct path resolved = resolve_setting_path(directory, path);
    struct textfile file;
    if (!textfile_read(resolved.text, PASSWORD_MAX_FILE_BYTES, &file, error))
        return false;
    /* Not textfile_parse_lines: a password may start with #. */
    bool has_nul = strlen(file.text) != file.length;
    char *secret = file.text + utf8_get_bom_length(file.text, file.length);
    secret += strspn(secret, whitespace);
    for (char *end = secret + strlen(secret); end > secret && strchr(whitespace, end[-1]) != NULL;)
        *--end = '\0';
    bool is_valid = !has_nul && secret[0] != '\0' && strpbrk(secret, "\r\n") == NULL;
    if (is_valid)
        memcpy(password->text, secret, strlen(secret) + 1);
    textfile_free(&file);
    return is_valid || error_set(error, "%s must contain the password as one line of UTF-8", resolved.text);
}

bool is_loopback_host(const char *host) {
    struct in_addr ip;
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "::1") == 0 ||
           (inet_pton(AF_INET, host, &ip) == 1 && ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET);
}

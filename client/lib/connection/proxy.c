#include "client/lib/connection/proxy.h"

#include <assert.h>
#include <ctype.h>
#include <sodium.h>
#include <stdio.h>
#include <strings.h>

#include "common/bytes.h"

enum { LOGIN_MAX_BYTES = (PROXY_LOGIN_BYTES - 1) / 4 * 3 - 1, HTTP_PORT = 80 };
enum { HTTP_CONTINUE = 100, HTTP_SWITCHING_PROTOCOLS = 101 };
static_assert(sodium_base64_ENCODED_LEN(LOGIN_MAX_BYTES + 1, sodium_base64_VARIANT_ORIGINAL) <= PROXY_LOGIN_BYTES,
              "libsodium aborts unless the longest login fits, with a colon added");

static bool parse_login(const char *text, const char *end, struct proxy *proxy, struct error *error) {
    uint8_t login[LOGIN_MAX_BYTES + 1];
    size_t length = 0;
    bool has_password = memchr(text, ':', (size_t)(end - text)) != NULL;
    for (; text < end && length < LOGIN_MAX_BYTES; length++) {
        bool escaped =
            *text == '%' && end - text >= 3 && sodium_hex2bin(login + length, 1, text + 1, 2, NULL, NULL, NULL) == 0;
        if (!escaped)
            login[length] = (uint8_t)*text;
        text += escaped ? 3 : 1;
    }
    if (!has_password)
        login[length++] = ':';
    sodium_bin2base64(proxy->login, sizeof proxy->login, login, length, sodium_base64_VARIANT_ORIGINAL);
    sodium_memzero(login, sizeof login);
    return text == end || error_set(error, "the proxy's login is longer than %d bytes", LOGIN_MAX_BYTES);
}

bool proxy_parse(const char *url, struct proxy *proxy, struct error *error) {
    static const char scheme[] = "http://";
    *proxy = (struct proxy){0};
    if (strncasecmp(url, scheme, strlen(scheme)) == 0)
        url += strlen(scheme);
    else if (strstr(url, "://") != NULL)
        return error_set(error, "a proxy's URL must start with http://, as it is reached by plain HTTP CONNECT");
    const char *at_sign = strrchr(url, '@'), *host = at_sign != NULL ? at_sign + 1 : url;
    if (at_sign != NULL && !parse_login(url, at_sign, proxy, error))
        return false;
    char address[NETADDR_HOST_MAX + 16];
    size_t length = strcspn(host, "/");
    bool has_port = memchr(host, ':', length) != NULL && host[length - 1] != ']';
    int written = snprintf(address, sizeof address, "%.*s", (int)MIN(length, (size_t)NETADDR_HOST_MAX + 8), host);
    if (!has_port)
        snprintf(address + written, sizeof address - (size_t)written, ":%d", HTTP_PORT);
    return (strlen(host + length) <= 1 && hostport_parse(address, &proxy->address, error)) ||
           error_set(error, "the proxy's URL is not usable; write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT");
}

size_t proxy_format_request(const struct proxy *proxy, const char *relay, char text[PROXY_REQUEST_BYTES]) {
    bool has_login = proxy->login[0] != '\0';
    return (size_t)snprintf(text, PROXY_REQUEST_BYTES, "CONNECT %s HTTP/1.1\r\nHost: %s\r\n%s%s%s\r\n", relay, relay,
                            has_login ? "Proxy-Authorization: Basic " : "", proxy->login, has_login ? "\r\n" : "");
}

/* Parses the response header at the start of `bytes`. Returns its status and sets `header_length`, or returns 0 if it
 * is incomplete, or PROXY_NOT_HTTP. */
static int parse_response(const uint8_t *bytes, size_t length, size_t *header_length) {
    static const char pattern[] = "HTTP/1.0 000"; /* 0 matches any digit */
    for (size_t i = 0; i < MIN(length, strlen(pattern)); i++)
        if (pattern[i] == '0' ? !isdigit(bytes[i]) : bytes[i] != (uint8_t)pattern[i])
            return PROXY_NOT_HTTP;
    for (size_t i = strlen(pattern); i < length; i++) {
        if (bytes[i] == '\n' && (bytes[i - 1] == '\n' || (bytes[i - 1] == '\r' && bytes[i - 2] == '\n'))) {
            int status = (bytes[9] - '0') * 100 + (bytes[10] - '0') * 10 + (bytes[11] - '0');
            *header_length = i + 1;
            return status >= 100 ? status : PROXY_NOT_HTTP;
        }
    }
    return 0;
}

int proxy_parse_response(const uint8_t *bytes, size_t length) {
    length = MIN(length, (size_t)PROXY_RESPONSE_MAX_BYTES);
    int status = HTTP_CONTINUE;
    /* After 101, the connection is no longer HTTP, so that status is final. */
    for (size_t offset = 0, header_length = 0; status / 100 == 1 && status != HTTP_SWITCHING_PROTOCOLS;
         offset += header_length)
        status = parse_response(bytes + offset, length - offset, &header_length);
    return status == 0 && length == PROXY_RESPONSE_MAX_BYTES ? PROXY_NOT_HTTP : status;
}

void proxy_format_error(const struct proxy *proxy, int status, struct error *error) {
    bool needs_login = status == 407 || status == 401; /* tinyproxy returns 401 for a wrong login */
    const char *fix = needs_login && proxy->login[0] == '\0' ? "it wants a login; put USER:PASSWORD@ in its URL"
                      : needs_login   ? "it does not accept the login; check the user and the password"
                      : status >= 500 ? "it could not connect; check the relay's address, and that throngd is running"
                                      : "it does not allow that address; many allow only port 443";
    if (status == PROXY_NOT_HTTP)
        error_format(error, "the proxy %s does not speak HTTP; check its port", proxy->address.host);
    else
        error_format(error, "the proxy %s answered %d: %s", proxy->address.host, status, fix);
}

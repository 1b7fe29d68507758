/* Parsing and formatting for an HTTP CONNECT proxy (RFC 9110, section 9.3.6). Performs no I/O. */
#ifndef THRONG_CLIENT_LIB_CONNECTION_PROXY_H
#define THRONG_CLIENT_LIB_CONNECTION_PROXY_H

#include <stddef.h>

#include "common/netaddr.h"

enum {
    PROXY_LOGIN_BYTES = 512,
    PROXY_REQUEST_BYTES = 1024,
    PROXY_RESPONSE_MAX_BYTES = 16384,
    PROXY_NOT_HTTP = 1, /* pseudo-status for a response that is not HTTP */
};

/* Contains credentials, so its owner must wipe it. */
struct proxy {
    struct hostport address;
    char login[PROXY_LOGIN_BYTES]; /* USER:PASSWORD in base64, or empty */
};

/* Parses `url`, of the form [http://][USER:PASSWORD@]HOST[:PORT][/], into `proxy`. `error` never quotes the URL, which
 * may contain a password. */
bool proxy_parse(const char *url, struct proxy *proxy, struct error *error);

/* Writes a CONNECT request for `relay` (HOST:PORT) to `text`, and returns its length. The caller must wipe `text`. */
size_t proxy_format_request(const struct proxy *proxy, const char *relay, char text[PROXY_REQUEST_BYTES]);

/* Parses the `length` bytes received from the proxy so far, skipping interim (1xx) responses as RFC 9110, section 15.2
 * requires. Returns the final status, 0 if more input is needed, or PROXY_NOT_HTTP if the input is malformed or has no
 * final status within PROXY_RESPONSE_MAX_BYTES. */
int proxy_parse_response(const uint8_t *bytes, size_t length);

/* Sets `error` to the cause and the fix for a `status` other than 2xx. */
void proxy_format_error(const struct proxy *proxy, int status, struct error *error);

#endif

/* The PROXY protocol, versions 1 and 2, with which a load balancer reports a connection's original source address.
 * HAProxy's doc/proxy-protocol.txt is the specification. */
#ifndef THRONG_SERVER_TRANSPORT_PROXY_PROTOCOL_H
#define THRONG_SERVER_TRANSPORT_PROXY_PROTOCOL_H

#include "server/transport/link.h"

enum { PROXY_HEADER_MAX_BYTES = 1024 }; /* version 2 allows more, for extensions that the relay does not read */

enum proxy_header_result { PROXY_HEADER_COMPLETE, PROXY_HEADER_PARTIAL, PROXY_HEADER_NONE, PROXY_HEADER_MALFORMED };

struct proxy_header {
    size_t length;
    bool has_source; /* false for the balancer's own connections, such as its health checks */
    struct in6_addr ip;
    uint16_t port;
};

/* Parses a PROXY header from the first `size` bytes of a connection (`size` > 0). `*header` is valid only if the result
 * is PROXY_HEADER_COMPLETE. */
enum proxy_header_result proxy_header_parse(const uint8_t *bytes, size_t size, struct proxy_header *header);

enum proxy_check_result { PROXY_CHECK_ACCEPTED, PROXY_CHECK_INCOMPLETE, PROXY_CHECK_REJECTED };

/* Checks the first `size` bytes of a connection, which must start with a PROXY header if and only if `link` comes from
 * an address in relay.balancers. On PROXY_CHECK_ACCEPTED, sets `*length` to the header's length, or 0, and sets the
 * address of `link` to the header's source address, if it has one. Logs a rejection. */
enum proxy_check_result proxy_check_header(const struct settings *settings, struct link *link, const uint8_t *bytes,
                                           size_t size, size_t *length);

#endif

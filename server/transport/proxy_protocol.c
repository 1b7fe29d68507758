#include "server/transport/proxy_protocol.h"

#include <arpa/inet.h>
#include <stdlib.h>

#include "common/bytes.h"
#include "server/base/log.h"
#include "server/transport/ip.h"

static const char v1_signature[] = "PROXY ", v2_signature[] = "\r\n\r\n\0\r\nQUIT\n";

enum { LINE_MAX_BYTES = 107, LINE_FIELDS = 6 };
enum { COMMAND_OFFSET = 12, FAMILY_OFFSET = 13, LENGTH_OFFSET = 14, ADDRESSES_OFFSET = 16 };
enum { COMMAND_LOCAL = 0x20, COMMAND_PROXY = 0x21, TCP_OVER_IPV4 = 0x11, TCP_OVER_IPV6 = 0x21 };
enum { MAX_TRANSPORT = 2, TLV_HEADER_BYTES = 3 };

/* The length of version 2's address block, by address family: unspecified, IPv4, IPv6 and Unix. */
static const size_t address_block_bytes[] = {0, 12, 36, 216};

/* Parses a decimal port from 0 to 65535, without a sign or leading zeros. */
static bool parse_port(const char *text, uint16_t *port) {
    size_t length = strlen(text);
    if (length == 0 || strspn(text, "0123456789") != length || (text[0] == '0' && length > 1))
        return false;
    unsigned long value = strtoul(text, NULL, 10);
    *port = (uint16_t)value;
    return value <= UINT16_MAX;
}

/* Parses `text` as an address of `family`, which is AF_INET or AF_INET6. */
static bool parse_ip(sa_family_t family, const char *text, struct in6_addr *ip) {
    union netaddr address = {.any.sa_family = family};
    if (inet_pton(family, text, family == AF_INET ? (void *)&address.v4.sin_addr : &address.v6.sin6_addr) != 1)
        return false;
    *ip = netaddr_get_ip(&address);
    return true;
}

/* Returns whether the `length` bytes of a version 2 PROXY command have a defined family and transport, a complete
 * address block, and then only complete type-length-value extensions. */
static bool is_valid_proxy_command(const uint8_t *bytes, size_t length) {
    unsigned family = bytes[FAMILY_OFFSET] >> 4, transport = bytes[FAMILY_OFFSET] & 0x0f;
    if (family >= COUNT_OF(address_block_bytes) || transport > MAX_TRANSPORT)
        return false;
    if (family == 0 || transport == 0) /* The receiver must ignore an unspecified protocol's block. */
        return true;
    size_t offset = ADDRESSES_OFFSET + address_block_bytes[family];
    while (offset + TLV_HEADER_BYTES <= length)
        offset += TLV_HEADER_BYTES + (size_t)load_be16(bytes + offset + 1);
    return offset == length;
}

/* Parses the text format: "PROXY TCP4|TCP6 SOURCE DESTINATION SOURCE_PORT DESTINATION_PORT", or "PROXY UNKNOWN"
 * followed by anything. */
static enum proxy_header_result parse_v1_header(const uint8_t *bytes, size_t size, struct proxy_header *header) {
    const uint8_t *end = memmem(bytes, MIN(size, (size_t)LINE_MAX_BYTES), "\r\n", 2);
    if (end == NULL)
        return size < LINE_MAX_BYTES ? PROXY_HEADER_PARTIAL : PROXY_HEADER_MALFORMED;
    char line[LINE_MAX_BYTES] = "", *rest = line, *fields[LINE_FIELDS];
    memcpy(line, bytes, (size_t)(end - bytes));
    for (size_t i = 0; i < LINE_FIELDS; i++)
        fields[i] = strsep(&rest, " ");
    *header = (struct proxy_header){.length = (size_t)(end + 2 - bytes)};
    if (strcmp(fields[1], "UNKNOWN") == 0)
        return PROXY_HEADER_COMPLETE;
    sa_family_t family = strcmp(fields[1], "TCP4") == 0 ? AF_INET : AF_INET6;
    if ((family == AF_INET6 && strcmp(fields[1], "TCP6") != 0) || fields[LINE_FIELDS - 1] == NULL || rest != NULL ||
        memchr(bytes, '\0', header->length) != NULL || !parse_ip(family, fields[2], &header->ip) ||
        !parse_ip(family, fields[3], &(struct in6_addr){0}) || !parse_port(fields[4], &header->port) ||
        !parse_port(fields[5], &(uint16_t){0}))
        return PROXY_HEADER_MALFORMED;
    header->has_source = true;
    return PROXY_HEADER_COMPLETE;
}

/* Parses the binary format: 16 fixed bytes, the source and destination addresses, their ports, and then extensions. */
static enum proxy_header_result parse_v2_header(const uint8_t *bytes, size_t size, struct proxy_header *header) {
    if (size < ADDRESSES_OFFSET)
        return PROXY_HEADER_PARTIAL;
    size_t length = ADDRESSES_OFFSET + (size_t)load_be16(bytes + LENGTH_OFFSET);
    size_t ip_bytes = bytes[COMMAND_OFFSET] != COMMAND_PROXY  ? 0
                      : bytes[FAMILY_OFFSET] == TCP_OVER_IPV4 ? 4
                      : bytes[FAMILY_OFFSET] == TCP_OVER_IPV6 ? 16
                                                              : 0;
    if ((bytes[COMMAND_OFFSET] != COMMAND_LOCAL && bytes[COMMAND_OFFSET] != COMMAND_PROXY) ||
        length > PROXY_HEADER_MAX_BYTES)
        return PROXY_HEADER_MALFORMED;
    if (size < length)
        return PROXY_HEADER_PARTIAL;
    if (bytes[COMMAND_OFFSET] == COMMAND_PROXY && !is_valid_proxy_command(bytes, length))
        return PROXY_HEADER_MALFORMED;
    *header = (struct proxy_header){.length = length, .has_source = ip_bytes > 0, .ip.s6_addr = {[10] = 0xff, 0xff}};
    if (header->has_source) {
        memcpy(header->ip.s6_addr + sizeof header->ip - ip_bytes, bytes + ADDRESSES_OFFSET, ip_bytes);
        header->port = load_be16(bytes + ADDRESSES_OFFSET + 2 * ip_bytes);
    }
    return PROXY_HEADER_COMPLETE;
}

enum proxy_header_result proxy_header_parse(const uint8_t *bytes, size_t size, struct proxy_header *header) {
    if (memcmp(bytes, v1_signature, MIN(size, sizeof v1_signature - 1)) == 0)
        return parse_v1_header(bytes, size, header);
    if (memcmp(bytes, v2_signature, MIN(size, sizeof v2_signature - 1)) == 0)
        return parse_v2_header(bytes, size, header);
    return PROXY_HEADER_NONE;
}

static bool is_in_network(const struct network *network, const struct in6_addr *ip) {
    size_t prefix_bytes = network->prefix_bits / 8;
    unsigned remaining_bits = network->prefix_bits % 8;
    return memcmp(&network->ip, ip, prefix_bytes) == 0 &&
           (remaining_bits == 0 ||
            (network->ip.s6_addr[prefix_bytes] ^ ip->s6_addr[prefix_bytes]) >> (8 - remaining_bits) == 0);
}

enum proxy_check_result proxy_check_header(const struct settings *settings, struct link *link, const uint8_t *bytes,
                                           size_t size, size_t *length) {
    bool trusted = false;
    for (size_t i = 0; i < settings->balancers.count; i++)
        trusted |= is_in_network(&settings->balancers.items[i], &link->ip);
    struct proxy_header header = {0};
    enum proxy_header_result result = proxy_header_parse(bytes, size, &header);
    if (result == PROXY_HEADER_PARTIAL)
        return PROXY_CHECK_INCOMPLETE;
    if (result != (trusted ? PROXY_HEADER_COMPLETE : PROXY_HEADER_NONE)) {
        log_rate_limited(
            "PROXY protocol", "refused a connection from %s: %s",
            ip_format(&link->ip, link->port, (char[NETADDR_TEXT_MAX]){0}),
            !trusted ? "it starts with a PROXY protocol header; if that is your balancer, add its address to "
                       "relay.balancers"
            : result == PROXY_HEADER_NONE
                ? "it has no PROXY protocol header; have the balancer send one, or take its address out of "
                  "relay.balancers"
                : "its PROXY protocol header is malformed, or is over 1024 bytes");
        return PROXY_CHECK_REJECTED;
    }
    if (header.has_source) {
        link->ip = header.ip;
        link->port = header.port;
    }
    *length = header.length;
    return PROXY_CHECK_ACCEPTED;
}

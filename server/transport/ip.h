/* Helpers for a client's IP address, stored as the 16 bytes that netaddr_get_ip returns (IPv4 is mapped into IPv6). */
#ifndef THRONG_SERVER_TRANSPORT_IP_H
#define THRONG_SERVER_TRANSPORT_IP_H

#include "common/netaddr.h"

static inline union netaddr ip_to_netaddr(const struct in6_addr *ip, uint16_t port) {
    return (union netaddr){.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = *ip}};
}

static inline const char *ip_format(const struct in6_addr *ip, uint16_t port, char text[NETADDR_TEXT_MAX]) {
    union netaddr address = ip_to_netaddr(ip, port);
    return netaddr_format(&address, text);
}

static inline bool ip_is_loopback(const struct in6_addr *ip) {
    union netaddr address = ip_to_netaddr(ip, 0);
    return netaddr_is_loopback(&address);
}

/* Returns how many leading bytes of `ip` identify one source for per-source limits: all of an IPv4 address, or an IPv6
 * /64. */
static inline size_t ip_get_source_prefix_bytes(const struct in6_addr *ip) {
    return IN6_IS_ADDR_V4MAPPED(ip) ? sizeof *ip : sizeof *ip / 2;
}

#endif

#include "server/transport/bind.h"

#include <errno.h>
#include <linux/filter.h>
#include <unistd.h>

#include "proto/handshake/handshake.h"
#include "server/base/host.h"
#include "server/memory/table.h"

enum { UDP_BUFFER_BYTES = 8 << 20, LISTEN_BACKLOG = 65535, MAX_BIND_ATTEMPTS = 16 }; /* the kernel caps the first two */

static bool set_socket_option(int fd, int level, int option, int value) {
    return setsockopt(fd, level, option, &value, sizeof value) == 0;
}

static int create_socket(const union netaddr *address, int type, bool v6_only) {
    int fd = socket(address->any.sa_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && address->any.sa_family == AF_INET6)
        set_socket_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, v6_only);
    return fd;
}

/* Attaches the BPF program that selects a worker's socket by session index. An initial HELLO has no session and is
 * steered by its ephemeral key, so that its duplicates reach the same worker. */
static bool attach_steering_filter(int fd, unsigned worker_count, unsigned worker_shift) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 4),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 3, 0),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, TABLE_INDEX_MASK),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, worker_shift),
        BPF_STMT(BPF_RET | BPF_A, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, HELLO_EPHEMERAL_OFFSET),
        BPF_STMT(BPF_ALU | BPF_MOD | BPF_K, worker_count),
        BPF_STMT(BPF_RET | BPF_A, 0),
    };
    struct sock_fprog program = {COUNT_OF(code), code};
    return setsockopt(fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program) == 0;
}

static bool bind_udp_socket(struct bound_sockets *sockets, unsigned worker, bool reuse_port, bool v6_only) {
    const union netaddr *address = &sockets->addresses.items[sockets->udp_counts[worker]];
    int fd = create_socket(address, SOCK_DGRAM, v6_only);
    if (fd < 0)
        return false;
    sockets->udp[worker][sockets->udp_counts[worker]++] = fd;
    bool v6 = address->any.sa_family == AF_INET6;
    return set_socket_option(fd, SOL_SOCKET, SO_RCVBUF, UDP_BUFFER_BYTES) &&
           set_socket_option(fd, SOL_SOCKET, SO_SNDBUF, UDP_BUFFER_BYTES) &&
           set_socket_option(fd, SOL_SOCKET, SO_REUSEPORT, reuse_port) &&
           set_socket_option(fd, v6 ? IPPROTO_IPV6 : IPPROTO_IP, v6 ? IPV6_RECVPKTINFO : IP_PKTINFO,
                             netaddr_is_wildcard(address)) &&
           bind(fd, &address->any, netaddr_get_size(address)) == 0;
}

/* Binds the TCP socket and every worker's UDP socket for listen address `index`. TCP is bound first and without
 * SO_REUSEPORT, which prevents a second relay from joining this relay's UDP socket group. */
static bool bind_address(struct bound_sockets *sockets, const struct settings *settings, size_t index,
                         unsigned worker_shift) {
    const union netaddr *requested = &settings->listen.items[index];
    unsigned worker_count = (unsigned)settings->workers;
    bool v6_only = settings_listen_is_v6_only(settings, index);
    int tcp_fd = create_socket(requested, SOCK_STREAM, v6_only);
    if (tcp_fd < 0)
        return false;
    sockets->tcp_fds[sockets->tcp_count++] = tcp_fd;
    if (!set_socket_option(tcp_fd, SOL_SOCKET, SO_REUSEADDR, 1) ||
        bind(tcp_fd, &requested->any, netaddr_get_size(requested)) != 0 || listen(tcp_fd, LISTEN_BACKLOG) != 0 ||
        getsockname(tcp_fd, &sockets->addresses.items[index].any, &(socklen_t){sizeof *requested}) != 0)
        return false;
    for (unsigned worker = 0; worker < worker_count; worker++)
        if (!bind_udp_socket(sockets, worker, worker_count > 1, v6_only))
            return false;
    return worker_count == 1 || attach_steering_filter(sockets->udp[0][index], worker_count, worker_shift);
}

bool bind_sockets(struct bound_sockets *sockets, const struct settings *settings, unsigned worker_shift,
                  struct error *error) {
    for (size_t index = 0, attempts = 1; index < settings->listen.count;) {
        if (bind_address(sockets, settings, index, worker_shift)) {
            sockets->addresses.count = ++index;
            continue;
        }
        int saved_errno = errno;
        bound_sockets_close(sockets);
        /* Retry if the port that the kernel chose for TCP is in use for UDP. */
        if (saved_errno != EADDRINUSE || netaddr_get_port(&settings->listen.items[index]) != 0 ||
            attempts++ == MAX_BIND_ATTEMPTS)
            return host_set_bind_error(&settings->listen.items[index], "relay.listen", saved_errno, error);
        index = 0;
    }
    return true;
}

void bound_sockets_close_tcp(struct bound_sockets *sockets) {
    while (sockets->tcp_count > 0)
        close(sockets->tcp_fds[--sockets->tcp_count]);
}

void bound_sockets_close(struct bound_sockets *sockets) {
    bound_sockets_close_tcp(sockets);
    for (size_t worker = 0; worker < SETTINGS_MAX_WORKERS; worker++)
        while (sockets->udp_counts[worker] > 0)
            close(sockets->udp[worker][--sockets->udp_counts[worker]]);
}

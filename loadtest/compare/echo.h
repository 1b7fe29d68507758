/* Baselines for the minimum cost of any relay: a thread that echoes or forwards bytes, with no cipher and no client
 * table. */
#ifndef THRONG_LOADTEST_COMPARE_ECHO_H
#define THRONG_LOADTEST_COMPARE_ECHO_H

#include <sched.h>

#include "common/netaddr.h"

struct echo;

enum echo_kind {
    ECHO_TCP,       /* epoll, with one read and one write per event */
    ECHO_UDP,       /* recvmmsg and sendmmsg */
    ECHO_FORWARDER, /* batches like a relay: reads all input, writes once per connection, then pauses */
};

/* A forwarder frame starts with its total length and its receiver's index, 16 bits each. A connection's first frame is
 * addressed to itself, which registers its index. */
enum {
    FORWARDER_LENGTH_OFFSET = 0,
    FORWARDER_RECEIVER_OFFSET = 2,
    FORWARDER_HEADER_BYTES = 4,
    FORWARDER_MAX_CONNECTIONS = 16
};

/* Starts a server thread pinned to `cpus`, which may be empty, and stores its address in `*address`. NULL on error. */
struct echo *echo_start(enum echo_kind kind, const cpu_set_t *cpus, union netaddr *address, struct error *error);

/* Stops and frees `echo`. Close its clients first. Accepts NULL. */
void echo_stop(struct echo *echo);

/* Returns the CPU time used by the server thread. */
double echo_get_cpu_seconds(const struct echo *echo);

/* Returns a socket of `type` bound to a free port of 127.0.0.1, which it stores in `*address`; or -1 with errno set. */
int echo_bind_loopback(int type, union netaddr *address);

#endif

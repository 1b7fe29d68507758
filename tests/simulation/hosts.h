/* Simulated hosts that run the real libthrong, each with its own network link to the simulated relay. The linker's
 * --wrap redirects the library's connect, clock and timer calls here. */
#ifndef THRONG_TESTS_SIMULATION_HOSTS_H
#define THRONG_TESTS_SIMULATION_HOSTS_H

#include <uv.h>

#include "client/lib/profile/profile.h"
#include "client/throng.h"

enum { HOST_COUNT = 12 };

/* Latency and bandwidth, the same in both directions. Datagrams are also subject to sim.impairments. */
struct host_link {
    unsigned delay_ms, bytes_per_second;
};

struct host {
    struct throng_profile profile; /* named h0, h1 and so on */
    struct host_link link;
    struct throng *client; /* NULL while the host is not running */
    uint64_t bytes_up, bytes_down;
    uv_timer_t *timer;
    uv_timer_cb timer_callback;
    uint64_t timer_deadline_ms;
    bool has_input;
};

extern struct host hosts[HOST_COUNT];

/* Initializes and enrols the hosts. Call it after sim_open. */
void hosts_open(void);

/* Kills every host and removes its connections. Call it before sim_close. */
void hosts_close(void);

/* Creates host->client with `handler`, and with `host` as its user pointer. The caller sets its options and starts
 * it. */
void host_create_client(struct host *host, throng_handler *handler);

/* Frees host->client without a graceful close, like SIGKILL. Data that it has already written is still delivered. */
void host_kill(struct host *host);

/* Breaks the TCP connections of `host`, and drops all data in flight on its link. */
void host_break_link(const struct host *host);

/* Restarts the relay without notifying any client. Its in-memory state and all data in flight are lost. */
void hosts_crash_relay(void);

/* Advances the clock by `elapsed_ms`, and runs one iteration of the relay, the links and each host that has work. */
void hosts_run_iteration(uint64_t elapsed_ms);

#endif

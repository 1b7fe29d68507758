/* A deterministic simulator. It runs the real relay, with two workers, and real endpoints on the caller's thread. The
 * clock, the random numbers and the UDP network are simulated, so the seed determines the run. Only one may be open at
 * a time. */
#ifndef THRONG_TESTS_SIMULATION_SIMULATOR_H
#define THRONG_TESTS_SIMULATION_SIMULATOR_H

#include "common/prng.h"
#include "proto/endpoint/endpoint.h"
#include "proto/tests/test_keys.h"
#include "server/worker/relay.h"

enum { SIM_CLIENTS = 4, SIM_DATAGRAM_BYTES = 1200 };

#define SIM_WALL_START_US (UINT64_C(1) << 50) /* initial value of the store's wall clock */

struct sim_client {
    struct profile profile;
    struct endpoint *endpoint; /* NULL until sim_connect_client */
    struct endpoint_options options;
    int fd;               /* TCP: one end of a socket pair */
    uint16_t source_port; /* UDP: change it to roam */
    uint64_t sent_ms;
    bool ready, ended;
    size_t input_length;
    uint8_t input[2 * FRAME_MAX_BYTES];
};

/* Faults applied to each datagram, in both directions. Random delays cause reordering. */
struct impairments {
    unsigned loss_percent, duplicate_percent, corrupt_percent, max_delay_ms;
    unsigned nat_timeout_ms; /* if nonzero, a client is reachable only this long after it last sent */
};

struct simulator {
    struct config_snapshot config;
    struct relay *relay;
    struct store *store; /* NULL unless the settings have store.enabled */
    struct engine *engine;
    struct sim_client clients[SIM_CLIENTS]; /* named a, b, c and d */
    struct impairments impairments;
    struct prng random;
    uint64_t now_ms;
    void (*on_event)(struct sim_client *client, const struct endpoint_event *event); /* may be NULL */
    void (*on_datagram)(uint16_t port, const uint8_t *bytes,
                        size_t length); /* sees each client-bound one; may be NULL */
};

extern struct simulator sim;

/* Starts the relay and the simulation from `seed`. `settings` is a NULL-terminated array of alternating names and
 * values. */
void sim_open(uint64_t seed, const char *const *settings);

/* Stops the relay, and aborts unless it has released every session and all of its memory budget. */
void sim_close(void);

/* Closes the link of `client`, if any, and starts a new handshake. `options` needs only the suite, the ports, udp and
 * gateway. */
void sim_connect_client(struct sim_client *client, struct endpoint_options options);

/* Frees the endpoint of `client` and closes its TCP socket, without sending a close record. */
void sim_disconnect_client(struct sim_client *client);

/* Sends raw `bytes` on the link of `client`. */
void sim_transmit(struct sim_client *client, const uint8_t *bytes, size_t length);

/* Fills `profile` with a new credential for `name`, for a client outside sim.clients. */
void sim_enroll(const char *name, struct profile *profile);

/* Returns a non-blocking socket connected to worker `worker_index`, modulo the worker count. The caller closes it. */
int sim_open_tcp_connection(size_t worker_index);

/* Sends a datagram to the relay from `source_port`, subject to sim.impairments. */
void sim_send_datagram(uint16_t source_port, const uint8_t *bytes, size_t length);

/* Replaces the relay with a new one. Datagrams that the old one sends while it stops are dropped. */
void sim_restart_relay(void);

/* Advances the clock by `elapsed_ms`, and runs one iteration of the network, each worker and each endpoint. */
void sim_run_iteration(uint64_t elapsed_ms);

/* Runs iterations until each connecting client is ready or has ended. */
void sim_wait_for_handshakes(void);

/* Returns the name hash and port of `client`. */
struct address sim_get_address(const struct sim_client *client);

#endif

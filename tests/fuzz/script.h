/* Runs fuzzer input as a script on the simulator. The first byte selects the relay's limits. Each step is then an
 * operation, a client, an argument and, for OP_BYTES, a chunk that the target interprets. */
#ifndef THRONG_FUZZ_SCRIPT_H
#define THRONG_FUZZ_SCRIPT_H

#include "fuzz/fuzz.h"
#include "tests/simulation/simulator.h"

enum script_op {
    OP_BYTES,
    OP_ADVANCE,       /* advances the clock by the argument squared, in ms */
    OP_CONNECT,       /* the argument is a suite and CONNECT_* bits */
    OP_CONNECT_ASYNC, /* as OP_CONNECT, without waiting for the handshake */
    OP_DISCONNECT,
    OP_CLOSE,
    OP_SEND, /* the argument selects the receiver and the size */
    OP_OPEN, /* opens argument + 1 ports */
    OP_REKEY,
    OP_ROAM,
    OP_COUNT
};

enum {
    CONNECT_SUITE_MASK = 7,
    CONNECT_UDP = 8,
    CONNECT_GATEWAY = 16,
    CONNECT_ANY_PORT = 32,
    CONNECT_SENDER_NAMES = 64
};

/* Handles an OP_BYTES step. Called only if `client` has an endpoint. */
typedef void script_bytes_fn(struct sim_client *client, uint8_t argument, struct input chunk);

/* Runs `script` against a relay without a store. */
void script_run(struct input script, script_bytes_fn *on_bytes);

/* Runs `script` against a relay with a store. */
void script_run_with_store(struct input script, script_bytes_fn *on_bytes);

/* Starts a seed in which client 0 connects with `connect_mode`, and client 1 over TCP. */
void script_seed_start(uint8_t connect_mode);

/* Appends traffic, a rekey and a close to the seed, and finishes it. */
void script_seed_finish(void);

#endif

/* Fuzzes raw bytes on a link in any state, in either direction, over TCP or UDP. Under suite none, whose tag is all
 * zeros, they can form valid records. */
#include <stdlib.h>

#include "fuzz/script.h"
#include "proto/endpoint/internal.h"

enum { TO_CLIENT = 1, OWN_SESSION = 2, NEXT_SEQUENCE = 4 };

static void inject_bytes(struct sim_client *client, uint8_t argument, struct input chunk) {
    struct endpoint_session *session = client->endpoint->primary;
    uint8_t *bytes = malloc(chunk.length + 1);
    CHECK(bytes != NULL);
    memcpy(bytes, chunk.bytes, chunk.length);
    engine_flush(sim.engine);
    if (session != NULL && chunk.length >= FRAME_HEADER_BYTES) {
        struct frame_header header = frame_read_header(bytes);
        if (argument & OWN_SESSION)
            header.session = session->id;
        if (argument & NEXT_SEQUENCE)
            header.sequence =
                argument & TO_CLIENT ? session->in.next_sequence | FRAME_FROM_RELAY : session->out.next_sequence++;
        frame_write_header(bytes, header);
    }
    if (argument & TO_CLIENT)
        CHECK(endpoint_receive(client->endpoint, bytes, chunk.length) <= chunk.length);
    else
        sim_transmit(client, bytes, chunk.length);
    free(bytes);
}

void fuzz_run_input(struct input input) {
    script_run(input, inject_bytes);
}

void fuzz_write_seeds(void) {
    static const uint8_t connect_modes[] = {SUITE_NONE, SUITE_NONE | CONNECT_UDP, SUITE_NONE | CONNECT_GATEWAY,
                                            SUITE_SCHEME2, SUITE_PHELIX | CONNECT_UDP};
    static const struct frame_header headers[] = {
        {FRAME_HELLO, 1, 496, 0, 0}, {FRAME_WELCOME, 1, 64, 0, 0}, {FRAME_COOKIE, 1, 16, 0, 0},
        {FRAME_REJECT, 1, 1, 0, 0},  {FRAME_MESSAGE, 1, 20, 0, 0}, {FRAME_ACK, 0, 16, 0, 0},
        {FRAME_NOTICE, 0, 17, 0, 0}, {FRAME_CONTROL, 0, 0, 0, 0},  {FRAME_GATEWAY, 0, 0, 0, 0}};
    for (size_t i = 0; i < COUNT_OF(connect_modes) * COUNT_OF(headers) * 2; i++) {
        uint8_t frame[FRAME_MAX_UNSEALED_BYTES] = {0}, connect_mode = connect_modes[i / 2 % COUNT_OF(connect_modes)];
        frame_write_header(frame, headers[i / 2 / COUNT_OF(connect_modes)]);
        script_seed_start(connect_mode);
        SEED(OP_BYTES, 0, OWN_SESSION | NEXT_SEQUENCE | (i % 2 ? TO_CLIENT : 0));
        seed_append_chunk(frame, frame_get_size(suite_find_by_id(connect_mode & CONNECT_SUITE_MASK), frame));
        script_seed_finish();
    }
}

/* One worker's handshake state: queued HELLOs, and gateways with ports to grant or remove. */
#ifndef THRONG_SERVER_HANDSHAKE_HANDSHAKES_H
#define THRONG_SERVER_HANDSHAKE_HANDSHAKES_H

#include "common/hash_table.h"
#include "server/routing/router.h"

enum { REFUSED_HELLO_SLOTS = 4096, COOKIE_KEY_BYTES = crypto_shorthash_siphashx24_KEYBYTES };

struct queued_hello {
    STAILQ_ENTRY(queued_hello) next;
    struct hash_node by_ephemeral;
    struct link *tcp_link; /* NULL over UDP */
    bool abandoned;        /* the TCP link has ended */
    bool has_cookie;       /* UDP: the HELLO has a valid cookie; otherwise `cookie` is the one to send */
    uint8_t cookie[FRAME_COOKIE_BYTES];
    struct ip_path path;
    uint64_t source, ephemeral; /* keyed hashes */
    size_t size;
    uint8_t frame[FRAME_MAX_UNSEALED_BYTES];
};

struct handshakes {
    struct context *context;
    struct transport *transport;
    struct sessions *sessions;
    struct router *router;

    const uint8_t *cookie_key; /* used by queue.c; the same on every worker */
    STAILQ_HEAD(hello_queue, queued_hello) rekey_queue, new_client_queue;
    struct hash_table hellos_by_ephemeral; /* every HELLO in either queue */
    struct refused_hello {
        uint32_t tag, refused_ms;
    } refused[REFUSED_HELLO_SLOTS]; /* UDP HELLOs that were recently refused for lack of capacity */
    struct fair_share by_source;
    uint32_t dequeued_count;
    bool is_admitting; /* until then every HELLO gets busy; see relay_begin_admitting */

    LIST_HEAD(, gateway) busy_gateways; /* gateways with pending work; see gateway.c */
};

/* Initializes `handshakes`, which must be zeroed. Borrows `router` and `cookie_key`. */
static inline void handshakes_init(struct handshakes *handshakes, struct router *router, const uint8_t *cookie_key) {
    handshakes->context = router->context;
    handshakes->transport = router->sessions->transport;
    handshakes->sessions = router->sessions;
    handshakes->router = router;
    handshakes->cookie_key = cookie_key;
    STAILQ_INIT(&handshakes->rekey_queue);
    STAILQ_INIT(&handshakes->new_client_queue);
}

/* Frees what `handshakes` has allocated. Both queues must be empty. */
static inline void handshakes_destroy(struct handshakes *handshakes) {
    hash_table_clear(&handshakes->hellos_by_ephemeral);
}

#endif

/* Internal declarations of the tunnel implementation. Nothing is freed while a handler could still reference it: failed
 * tunnels and locally reset streams are queued, and tunnel_mux_flush frees them.
 *
 * The files are layered, highest first: mux.c, receive.c, send.c, stream.c, keys.c, packets.c, tunnel.c. */
#ifndef THRONG_PROTO_TUNNEL_INTERNAL_H
#define THRONG_PROTO_TUNNEL_INTERNAL_H

#include "common/hash_table.h"
#include "common/list.h"
#include "proto/tunnel/tunnel.h"
#include "proto/tunnel/window.h"
#include "proto/tunnel/wire.h"
#include "proto/wire/flow.h"

enum {
    TUNNEL_MUX_BATCH_SIZE = 32,            /* records sealed or opened per call */
    TUNNEL_SEND_BUFFER_BYTES = 256 * 1024, /* stream data queued for sealing, per tunnel */
};

struct packet {
    struct list link;
    struct address to;
    size_t length; /* plaintext length until sealed, then total length */
    uint8_t bytes[PACKET_MAX_BYTES];
};

/* The key and counters for one direction of a tunnel. */
struct direction_key {
    uint8_t key[KEY_BYTES]; /* stored form, which for both suites is the raw key */
    struct flow flow;
    uint8_t key_epoch;
};

enum tunnel_state { TUNNEL_NEW, TUNNEL_HANDSHAKING, TUNNEL_ESTABLISHED };
enum rekey_state { REKEY_NONE, REKEY_REQUESTED, REKEY_HANDSHAKING, REKEY_SWITCHING };

enum peer_resource { PEER_TUNNELS, PEER_STREAMS, PEER_RESOURCE_COUNT };

/* Resource usage of one peer name, counted separately for incoming tunnels and for locally initiated ones. */
struct peer_usage {
    struct list link, tunnels;
    uint64_t name;
    bool initiator;
    size_t counts[PEER_RESOURCE_COUNT]; /* excludes failed tunnels */
    struct window_share tunnel_credit, stream_credit;
};

struct tunnel {
    struct tunnel_mux *mux;
    struct peer_usage *usage;
    struct list mux_node;
    struct hash_node by_id;
    struct list sibling;   /* in peer_usage.tunnels */
    struct list work_node; /* in tunnel_mux.ready or tunnel_mux.failed */
    struct address peer;
    char name[NAME_BYTES];
    uint32_t id, last_stream_id;
    bool initiator;
    enum tunnel_state state;
    bool connect_failed; /* while it waited for a link */
    uint64_t last_received_ms, last_sent_ms, last_grant_ms, key_installed_ms;
    uint64_t last_active_ms; /* when it last had a stream */
    uint64_t round_trip_ms;  /* end to end, measured by the handshake */

    const struct suite *suite;
    struct direction_key out, in;
    enum rekey_state rekey_state;
    struct noise noise;

    struct list streams;
    struct list blocked_streams; /* streams with credit that await send buffer space */
    struct list pending;         /* packets of stream frames, not yet sealed */
    size_t pending_bytes;
    uint64_t credit;
    struct window window;
    bool recently_used;        /* it has spent credit since the last sweep */
    bool should_return_credit; /* it is idle and should return surplus credit */

    bool failed;
    enum stream_close_reason close_reason;
    enum abort_reason abort_reason;
    struct error error;
};

enum stream_state { STREAM_OPENING, STREAM_REQUESTED, STREAM_OPEN, STREAM_ABORTED };

struct stream {
    struct tunnel *tunnel;
    struct hash_node by_id;
    struct list sibling, blocked_node;
    struct list scheduled_node; /* in tunnel_mux.scheduled_streams: resumed or reset locally */
    struct list draining_node;  /* in tunnel_mux.draining: reset by the peer, with data still buffered */
    char *reset_text;           /* set while draining */
    uint64_t last_consumed_ms;  /* when the application last consumed data */
    void *user;
    uint32_t id;
    enum stream_state state;
    uint64_t sent_bytes, received_bytes, credit;
    struct window window;
    struct list receive_buffer; /* chunks that the application has not consumed */
    bool retried, recently_used, write_blocked;
    bool end_sent, end_confirmed, end_received, end_delivered;
};

struct allowed_peer {
    uint64_t hash;
    char name[NAME_BYTES];
};

/* Received records of one suite, to be opened together. */
struct incoming_batch {
    const struct suite *suite;
    size_t count, used_bytes;
    struct suite_job jobs[TUNNEL_MUX_BATCH_SIZE];
    struct tunnel *tunnels[TUNNEL_MUX_BATCH_SIZE];
    uint8_t bytes[TUNNEL_MUX_BATCH_SIZE * PACKET_MAX_BYTES];
};

struct tunnel_mux {
    const struct kernel *kernel;
    const struct profile *profile;
    const struct tunnel_mux_handlers *handlers;
    void *user;
    struct allowed_peer *allowed;
    size_t allowed_count, allowed_capacity;
    uint64_t now_ms, next_tick_ms, next_sweep_ms;
    uint32_t message_id;
    uint32_t last_unknown_id; /* tunnel id of the last ABORT_UNKNOWN_TUNNEL sent */

    struct error close_error;
    bool is_link_up, closed;
    uint32_t port;
    const struct suite *suite; /* preferred suite */
    struct limits limits;

    struct list peer_usages, tunnels, ready, failed, scheduled_streams, draining;
    size_t tunnel_count, max_tunnels, stream_count, max_streams;
    struct window_pool tunnel_pool, stream_pool;
    struct list output, free_packets;
    size_t output_count, free_packet_count;
    struct hash_table tunnels_by_id, streams_by_id;
    struct incoming_batch incoming;
};

/* tunnel.c */
/* Creates a tunnel. At the limit, an incoming tunnel may evict one of another peer name. Returns NULL if the limit is
 * reached or allocation fails. */
struct tunnel *tunnel_new(struct tunnel_mux *mux, struct address peer, uint32_t id, bool initiator);
/* Wipes and frees `tunnel`, whose streams and packets must already be released. */
void tunnel_free(struct tunnel *tunnel);

/* Returns the tunnel with this `peer`, `id` and role, or NULL. */
struct tunnel *tunnel_find(struct tunnel_mux *mux, struct address peer, uint32_t id, bool initiator);
/* Returns the outgoing tunnel for new streams to `name` and `port`, creating it if necessary. On failure, returns NULL
 * and sets `error`. */
struct tunnel *tunnel_get_or_create(struct tunnel_mux *mux, const char *name, uint32_t port, struct error *error);
/* Appends `tunnel` to the ready list, so that tunnel_mux_flush sends its pending output. */
void tunnel_schedule(struct tunnel *tunnel);
/* Marks `tunnel` as failed and queues it for teardown; later failures are ignored. The error message is the peer's name
 * followed by the formatted text. Returns false. */
__attribute__((format(printf, 4, 5))) bool tunnel_fail(struct tunnel *tunnel, enum stream_close_reason close_reason,
                                                       enum abort_reason abort_reason, const char *format, ...);

/* Fails `tunnel` because the peer violated the protocol. Returns false. */
bool tunnel_fail_protocol(struct tunnel *tunnel);

/* Fails `tunnel` because an allocation failed. Returns false. */
bool tunnel_fail_out_of_memory(struct tunnel *tunnel);
/* Returns the incoming peer that uses the most of `resource`, if it uses at least 2 more than `requester`. Otherwise
 * returns NULL. */
struct peer_usage *peer_usage_find_victim(struct tunnel_mux *mux, uint64_t requester, enum peer_resource resource);

/* packets.c */
/* Removes the first of `packets` and returns it to the free list. */
void packets_release_first(struct tunnel_mux *mux, struct list *packets);

/* Releases every packet in `packets`. */
void packets_release(struct tunnel_mux *mux, struct list *packets);

/* Queues an unsealed handshake or abort packet. Drops it if the link is down, the backlog is full or allocation
 * fails. */
void packets_queue_unsealed(struct tunnel_mux *mux, struct address to, struct frame_header header, const uint8_t *body);
/* Assigns `packet` a sequence number and queues it. The caller must seal the returned job before the output queue is
 * next transmitted. */
struct suite_job packets_queue_record(struct tunnel *tunnel, enum packet_kind kind, struct packet *packet);
/* Seals and queues one control frame immediately, ahead of pending stream frames. May use the key's reserved blocks. */
void packets_queue_control(struct tunnel *tunnel, enum tunnel_frame kind, uint64_t number, const uint8_t *body,
                           size_t length);
/* Queues a stream frame, whose body must fit in one record. Returns false if the tunnel has failed. */
bool packets_queue_frame(struct tunnel *tunnel, struct frame_header header, const uint8_t *body);
/* Returns the largest frame body that fits in the last pending record, or in a new record if that one is nearly
 * full. */
size_t packets_get_frame_space(const struct tunnel *tunnel);

/* keys.c */
/* Sends the first Noise message, for a new tunnel or a rekey. Initiator only. */
void keys_start_handshake(struct tunnel *tunnel);

/* Processes a Noise `message` from the peer, and sends the next one if any. Fails the tunnel on error. */
void keys_handle_noise(struct tunnel *tunnel, const uint8_t *message, size_t length);

/* Handles TUNNEL_RENEW, the responder's request for a rekey. */
void keys_handle_rekey_request(struct tunnel *tunnel);

/* Handles TUNNEL_SWITCH, after which the peer seals under the new key. */
void keys_handle_switch(struct tunnel *tunnel);

/* Starts or requests a rekey once the send key has used half of its blocks or lifetime. */
void keys_rekey_if_due(struct tunnel *tunnel);
/* Returns whether the send key has the blocks and lifetime left for an ordinary record of `length` bytes. */
bool keys_may_seal(const struct tunnel *tunnel, size_t length);

/* stream.c */
/* Returns stream `id` of `tunnel`, or NULL if it does not exist or has been reset. */
struct stream *stream_find(struct tunnel *tunnel, uint32_t id);

/* Handles any stream frame other than DATA. */
void stream_handle_frame(struct tunnel *tunnel, struct frame_header header, const uint8_t *body);
/* Validates a DATA frame and charges it to the receive window. Returns true if it has bytes for stream_deliver. Fails
 * the tunnel if it is invalid. */
bool stream_validate_data(struct stream *stream, struct frame_header header);

/* Passes the bytes of one or more DATA frames to on_data, and buffers what it does not consume. */
void stream_deliver(struct stream *stream, const uint8_t *bytes, size_t length);

/* Delivers buffered data, and closes `stream` if it is finished or reset. May free `stream`. */
void stream_process_pending(struct stream *stream);

/* Returns surplus send credit to the peer if `stream` has been idle since the last sweep. */
void stream_return_idle_credit(struct stream *stream);

/* Closes `stream` because its tunnel failed, or retries it in a new tunnel if it is still opening. */
void stream_on_tunnel_failed(struct stream *stream);

/* Unlinks and frees `stream` without calling a handler. */
void stream_free(struct stream *stream);

/* Calls on_writable for the blocked streams of `tunnel`. */
void streams_notify_writable(struct tunnel *tunnel);

/* Closes draining streams whose drain timeout has expired. */
void streams_expire_draining(struct tunnel_mux *mux);

/* send.c */
/* Transmits the output queue, then seals the next batch into it. Returns false if no further progress is possible
 * now. */
bool send_batch(struct tunnel_mux *mux);

/* receive.c */
/* Opens the batched incoming records and handles their frames. */
void receive_batch(struct tunnel_mux *mux);

static inline bool is_same_address(struct address a, struct address b) {
    return a.name == b.name && a.port == b.port;
}

/* Returns the direction bit for the sequence field of packets that this end sends. */
static inline uint64_t tunnel_get_direction_bit(const struct tunnel *tunnel) {
    return tunnel->initiator ? 0 : PACKET_FROM_RESPONDER;
}

#endif

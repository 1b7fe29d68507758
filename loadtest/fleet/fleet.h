/* Runs many libthrong clients on one event loop, and tracks each message's delivery state. One fleet per process. */
#ifndef THRONG_LOADTEST_FLEET_FLEET_H
#define THRONG_LOADTEST_FLEET_FLEET_H

#include "client/throng.h"
#include "common/prng.h"

enum transport { TRANSPORT_TCP, TRANSPORT_UDP, TRANSPORT_GATEWAY };

enum { FLEET_MIN_PAYLOAD = 4, FLEET_SAFE_UDP_PAYLOAD = 1000 };

struct fleet_member {
    struct throng_profile *profile;
    struct throng *client;
    struct throng_address address;
    enum transport transport;
    const char *suite; /* NULL for the default */
    bool online;
    uint32_t connect_count;              /* times that it has come online */
    uint32_t generation;                 /* number of clients created for it */
    uint32_t link_changed_at_message;    /* sent_count when its link last connected, closed or was replaced */
    uint32_t backlog;                    /* pending messages that were sent to it while it was paused */
    uint32_t backlog_cleared_at_message; /* sent_count when a backlog message last completed */
    uint64_t online_ns, paused_until_ms;
    uint64_t reading_since_ns; /* when it last came online or resumed reading */
};

struct fleet {
    struct fleet_member *members;
    uint32_t size, online_count, sent_count, pending_count;
    uint32_t first_timed_message; /* earlier messages are excluded from latency statistics */
    uint64_t notice_count;        /* for messages sent without an acknowledgement request */
    struct prng prng;
};

extern struct fleet fleet;

/* Creates `size` members from `directory`/c0.profile, c1.profile and so on, with capacity for `max_messages`. Exits on
 * error. */
void fleet_load(const char *directory, uint32_t size, uint64_t max_messages);

/* Starts a new client for `member`. An existing client is closed at once or, with `evict`, left for the relay to evict.
 * Exits on error. */
void fleet_start_client(struct fleet_member *member, bool evict);

/* Pauses reading for `member` and records `until_ms`, when the caller should resume it. 0 resumes reading. */
void fleet_pause(struct fleet_member *member, uint64_t until_ms);

/* Sends a tracked message of `length` bytes. Does nothing if the client rejects the send or max_messages is reached. */
void fleet_send(struct fleet_member *from, struct fleet_member *to, size_t length);

/* Closes every client, after which the event loop exits. */
void fleet_close(void);

/* Prints the totals as members of a JSON object, and frees the fleet. */
void fleet_print_totals(void);

#endif

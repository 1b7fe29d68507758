/* The relay's counters and gauges. Every field is a uint64_t, so that the workers' copies can be summed as arrays. */
#ifndef THRONG_SERVER_CONTEXT_STATS_H
#define THRONG_SERVER_CONTEXT_STATS_H

#include "crypto/suite.h"
#include "proto/wire/reason.h"

enum transport_kind { TRANSPORT_TCP, TRANSPORT_UDP, TRANSPORT_GATEWAY, TRANSPORT_END };

struct stats {
    /* Counters. */
    uint64_t messages_received;            /* authenticated and in sequence; each is then relayed or refused */
    uint64_t messages_relayed;             /* queued for their receiver */
    uint64_t messages_refused[NOTICE_END]; /* each causes a notice to the sender */
    uint64_t acks_relayed, acks_dropped;
    uint64_t message_time_ns, message_time_count; /* from reading a record to writing the resulting output */
    uint64_t bytes_received, bytes_sent;
    uint64_t bytes_discarded;   /* still queued when their link ended */
    uint64_t datagrams_dropped; /* rejected by the socket on send */
    uint64_t handshakes_granted, handshakes_refused[REASON_END];
    uint64_t handshakes_repeated; /* duplicate HELLOs that got a pending session's cached response */
    uint64_t resumptions;         /* granted handshakes that used a ticket */
    uint64_t cookies_sent;
    uint64_t frames_refused[REASON_END]; /* bad_tag, bad_sequence, reflected, cut_short, malformed, unknown_session */
    uint64_t frames_ignored;             /* valid, but of a kind unknown to this version */
    uint64_t sessions_ended[REASON_END]; /* confirmed sessions only; goodbye includes a TCP disconnect */
    uint64_t links_timed_out;            /* before a session was confirmed */
    uint64_t rekeys;
    uint64_t batch_waits;
    uint64_t address_changes;                    /* UDP */
    uint64_t accept_pauses;                      /* at the connection, descriptor or memory limit */
    uint64_t backplane_sent, backplane_received; /* messages */
    uint64_t backplane_packets_refused,
        backplane_packets_dropped; /* not authentic or stale; no buffer space or NATS down */
    uint64_t backplane_publications, backplane_searches, backplane_resends, backplane_nodes_lost;
    uint64_t publications, live_copies, live_copies_missed;

    /* Gauges. */
    uint64_t live_subscriptions;
    uint64_t sessions[TRANSPORT_END]; /* sessions that hold an address */
    uint64_t sessions_by_suite[SUITE_ID_END];
    uint64_t connections, gateways, pending, handshakes_waiting, key_groups;
    uint64_t sleepers_asleep;
    uint64_t queued_bytes;
    uint64_t credentials_expiring;    /* links whose credential expires within admin.expiry_warning */
    uint64_t links_on_old_authority;  /* links signed by any but the first trusted authority */
    uint64_t links_on_old_relay_key;  /* links whose last handshake used a previous relay key */
    uint64_t workers_applying_config; /* workers whose three gauges above predate the last reload */
    uint64_t backplane_up, backplane_nodes, backplane_store_nodes, backplane_queued_bytes;
    uint64_t memory_used, memory_budget; /* bytes, as charged to the memory budget */
};

#endif

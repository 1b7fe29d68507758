/* Accounts for the memory that links hold across loop iterations: send queues, partial frames and held records. It is
 * charged to each link's name, across all workers. A link with no backlog is never charged. Functions that take a
 * `link` require it to have an identity. */
#ifndef THRONG_SERVER_TRANSPORT_BACKLOG_H
#define THRONG_SERVER_TRANSPORT_BACKLOG_H

#include "server/memory/fair_share.h"
#include "server/transport/link.h"

struct transport;

/* Returns the group and name to which the memory of `link` is charged. */
struct quota_owner link_get_quota_owner(const struct transport *transport, const struct link *link);

/* Charges `bytes` to the name of `link`. */
void backlog_charge(const struct transport *transport, const struct link *link, size_t bytes);

/* Refunds `bytes` that backlog_charge charged to the name of `link`. */
void backlog_refund(const struct transport *transport, const struct link *link, size_t bytes);

/* Returns whether backlogs are close to blocking new clients, and the name or group of `link` exceeds its fair
 * share. */
bool backlog_is_over_share(const struct transport *transport, const struct link *link);

/* Returns whether backlogs are blocking new clients, and the name of `link` is a heavy user. */
bool backlog_should_evict(const struct transport *transport, const struct link *link);

/* Returns whether backlogs are at or near the soft limit, beyond which heavy users are refused. Thread-safe. */
bool backlog_is_full(uint64_t max_memory);

/* Updates the charge of `connection` to match its send queue and partial frame. For tcp.c. */
void backlog_update_charge(struct transport *transport, struct tcp_connection *connection);

/* Returns the allocation priority for buffering a large partial frame of `connection`. */
enum alloc_priority backlog_get_frame_priority(const struct transport *transport,
                                               const struct tcp_connection *connection);

/* Accounts for `connection`, which is ending. If it has unsent bytes, it retains its identity, and stays charged, until
 * its socket is closed. A name may have as many such connections as its session quota. A connection over that limit, or
 * one that timed out, is aborted instead. */
void backlog_begin_closing(struct transport *transport, struct tcp_connection *connection);

/* Releases the charge and the identity that backlog_begin_closing retained, if any. */
void backlog_end_closing(struct transport *transport, struct tcp_connection *connection);

#endif

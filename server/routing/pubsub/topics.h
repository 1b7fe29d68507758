/* Handles PUBLISH and SUBSCRIBE records, and distributes publications to every worker and node. */
#ifndef THRONG_SERVER_ROUTING_PUBSUB_TOPICS_H
#define THRONG_SERVER_ROUTING_PUBSUB_TOPICS_H

#include "server/routing/router.h"
#include "server/session/open.h"
#include "server/session/seal.h"

/* Handles the PUBLISH or SUBSCRIBE record `opened`. `reject_status` is STORE_OK or STORE_RATE_LIMITED. May be called
 * with the registry lock held. */
void topics_handle_record(struct router *router, const struct opened_record *opened, enum store_status reject_status);

/* Sends the `plaintext` of a PUBLICATION to the live subscribers of this node, and of the other nodes if
 * `to_other_nodes`. */
void topics_broadcast(struct router *router, uint64_t group, struct byte_span plaintext, uint8_t flags,
                      bool to_other_nodes);

/* Flags a gap for every live subscriber on this node: publications may have been lost. Any thread. */
void topics_report_gap(struct shared_routing *shared);

/* Broadcasts the publication attached to the local store's `response` to a PUBLISH, if any, and truncates `response` to
 * the part for the publisher. */
void topics_handle_publish_response(struct router *router, struct store_response *response);

/* Sends `response` as a SUBSCRIBED record. One that contains retained values is subject to the queue limit like a
 * message, and is replaced by STORE_BUSY if rejected. */
void topics_send_subscribed(const struct seal_batch *batch, const struct session_ref *to, struct byte_span response);

/* Returns whether the current rights of `consumer` forbid the topic of the MAIL with this `plaintext`. */
bool topics_is_mail_forbidden(const struct sessions *sessions, const struct session_ref *consumer,
                              struct byte_span plaintext);

/* Asks the store to drop the forbidden MAIL with this `plaintext`, and the forbidden copies that follow it. */
void topics_drop_mail(struct router *router, const struct session_ref *consumer, struct byte_span plaintext);

#endif

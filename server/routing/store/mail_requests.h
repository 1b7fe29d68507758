/* Validation of KEEP, READ and SETTLE records before they are submitted to the store. */
#ifndef THRONG_SERVER_ROUTING_STORE_MAIL_REQUESTS_H
#define THRONG_SERVER_ROUTING_STORE_MAIL_REQUESTS_H

#include "server/routing/router.h"
#include "server/session/open.h"

/* Validates the record `opened`, and submits or rejects it. `reject_status` is STORE_OK or STORE_RATE_LIMITED. May be
 * called with the registry lock held. */
void mail_requests_handle_record(struct router *router, const struct opened_record *opened,
                                 enum store_status reject_status);

#endif

/* Lists the non-empty mailboxes, from a process other than the relay. Works whether or not the relay is running. */
#ifndef THRONG_SERVER_STORE_MAIL_LISTING_H
#define THRONG_SERVER_STORE_MAIL_LISTING_H

#include "server/store/mail/stored_message.h"

struct listed_mailbox {
    struct mailbox_address address;
    char group[NAME_BYTES], name[NAME_BYTES]; /* empty if no sender has supplied the text */
    uint64_t messages, bytes;
    uint64_t oldest_ms;       /* when its first message was stored */
    uint64_t too_large_bytes; /* size of a stored message that was too large for a consumer, or 0 */
};

/* Calls `visit` for each non-empty mailbox. No transaction is open while `visit` runs, so it may be slow. Returns false
 * if the engine fails. */
bool store_list_mailboxes(struct engine *engine, void (*visit)(void *context, struct listed_mailbox *mailbox),
                          void *context, struct error *error);

#endif

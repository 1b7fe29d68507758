/* Keeps the file ticket.keys synchronized with a running node's ticket keys. Main thread only. */
#ifndef THRONG_SERVER_IDENTITY_TICKET_FILE_H
#define THRONG_SERVER_IDENTITY_TICKET_FILE_H

#include "server/identity/tickets.h"

struct ticket_file {
    const char *directory;
    struct tickets *tickets;
    uint32_t saved_version;
    uint64_t retry_at_us;
    bool warned; /* the current save failure has been logged */
};

/* Merges the file into the node's keys, enables or disables tickets, and saves the result. Call at startup and at each
 * reload. Tickets are only an optimization, so read and write errors are logged and are not fatal. */
void ticket_file_load(struct ticket_file *file, bool enabled);

/* Advances the keys to the current day, and saves them if they have changed. Call a few times per second. */
void ticket_file_maintain(struct ticket_file *file);

/* Replaces the keys in the file with one new chain, for `throngd rotate`. Call after directory_acquire_write_lock.
 * Returns false and sets `error` if the file cannot be written. */
bool ticket_file_rotate(const char *directory, struct error *error);

#endif

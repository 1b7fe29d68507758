/* The paged response to one "events" request. */
#ifndef THRONG_SERVER_ADMIN_EVENT_LIST_H
#define THRONG_SERVER_ADMIN_EVENT_LIST_H

#include <stdio.h>

#include "server/events/events.h"

/* Zero-initialize it. */
struct event_list {
    struct buffered_event_list buffered;
    size_t next_index;
    uint64_t after_sequence, nameless_count;
    char name[NAME_BYTES];
    bool is_started;
    bool is_first_request; /* the caller has had no earlier response, so it also gets the refusals on disk */
    bool disk_failed;      /* the refusals on disk could not be read */
};

/* Writes the next page of events to `out`. `arguments` is "RUN AFTER [NAME]": the run ID and last sequence number of an
 * earlier response, or zeros. `run_id` identifies this start of the relay. Returns the response's final object, or NULL
 * if more pages follow. */
json_t *event_list_write_page(struct event_list *list, const char *arguments, uint64_t run_id, FILE *out);

/* Frees the events that `list` owns, but not `list` itself. */
void event_list_free(struct event_list *list);

#endif

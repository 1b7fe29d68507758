#include "server/admin/event_list.h"

#include <stdlib.h>

#include "common/bytes.h"
#include "server/admin/json_line.h"
#include "server/base/log.h"

enum { EVENT_PAGE_ROWS = 128 };

static bool start_list(struct event_list *list, const char *arguments, uint64_t run_id) {
    char *rest;
    bool same_run = strtoull(arguments, &rest, 10) == run_id;
    uint64_t after_sequence = strtoull(rest, &rest, 10);
    list->after_sequence = same_run ? after_sequence : 0;
    list->is_started = true;
    list->is_first_request = strtoull(arguments, NULL, 10) == 0;
    snprintf(list->name, sizeof list->name, "%s", rest + strspn(rest, " "));
    return events_list_recent(list->after_sequence, &list->buffered);
}

/* Returns whether `event`, a refusal of the list's name, is among the list's events. */
static bool is_in_memory(const struct event_list *list, const json_t *event) {
    bool found = false;
    for (size_t i = 0; i < list->buffered.count && !found; i++) {
        const struct event *candidate = &list->buffered.events[i].event;
        if (!event_is_refusal(candidate) || strcmp(candidate->name, list->name) != 0)
            continue;
        json_t *object = event_to_json(candidate);
        found = json_equal(object, event);
        json_decref(object);
    }
    return found;
}

/* Prints the last refusals of the list's name that are only on disk. */
static void print_last_refusals(struct event_list *list, FILE *out) {
    json_t *events = json_array(), *event;
    struct error error;
    size_t index;
    list->disk_failed = !events_find_last_refusals(list->name, events, &error);
    if (list->disk_failed)
        log_rate_limited("last refusals", "cannot read clients' last refusals: %s", error.text);
    json_array_foreach(events, index, event) {
        if (is_in_memory(list, event))
            continue;
        json_object_set_new(event, "repeats", json_integer(0));
        json_line_print(out, json_incref(event));
    }
    json_decref(events);
}

json_t *event_list_write_page(struct event_list *list, const char *arguments, uint64_t run_id, FILE *out) {
    if (!list->is_started && !start_list(list, arguments, run_id))
        return json_pack("{s:s}", "error", "the relay is out of memory");
    if (list->next_index == 0 && list->name[0] != '\0' && list->is_first_request)
        print_last_refusals(list, out);
    for (size_t end = MIN(list->next_index + EVENT_PAGE_ROWS, list->buffered.count); list->next_index < end;
         list->next_index++) {
        const struct buffered_event *entry = &list->buffered.events[list->next_index];
        list->nameless_count += entry->event.name[0] == '\0';
        if (list->name[0] != '\0' && strcmp(list->name, entry->event.name) != 0)
            continue;
        json_t *object = event_to_json(&entry->event);
        json_object_set_new(object, "repeats", json_integer((json_int_t)entry->duplicate_count));
        json_line_print(out, object);
    }
    if (list->next_index < list->buffered.count)
        return NULL;
    uint64_t dropped =
        list->buffered.last_sequence - MIN(list->after_sequence, list->buffered.last_sequence) - list->buffered.count;
    return json_pack("{s:b, s:I, s:I, s:I, s:I, s:b, s:b}", "done", true, "run", (json_int_t)run_id, "last",
                     (json_int_t)list->buffered.last_sequence, "dropped", (json_int_t)dropped, "nameless",
                     (json_int_t)list->nameless_count, "has_file", events_have_file(), "disk_failed",
                     list->disk_failed);
}

void event_list_free(struct event_list *list) {
    free(list->buffered.events);
}

#include "server/cluster/sync/presence_sync.h"

enum {
    MAX_NAMES_PER_BARRIER = 8192,
    OFFLINE_DEBOUNCE_MS =
        100, /* delay before sending an offline change, so that a client that moves to another node causes no event */
};

/* The state of a name whose links on this node have changed. */
struct presence_entry {
    struct hash_node entry;
    struct list list_node;
    struct presence_change latest;
    uint64_t changed_ms;
    bool is_advertised_online; /* peers consider the name online here. The next change to send is offline if set,
                                  otherwise online */
    bool has_connected;        /* since its last change was sent */
    bool is_in_flight, is_suppressed;
};

void presence_sync_init(struct presence_sync *presence, struct peers *peers) {
    presence->peers = peers;
    list_init(&presence->pending);
    list_init(&presence->in_flight);
}

static struct presence_entry *get_entry(struct list *list_node) {
    return CONTAINER_OF(list_node, struct presence_entry, list_node);
}

static void free_entry(struct presence_sync *presence, struct presence_entry *state) {
    hash_table_remove(&presence->by_name, &state->entry);
    budget_free(state, sizeof *state);
}

void presence_sync_destroy(struct presence_sync *presence) {
    while (!list_is_empty(&presence->pending))
        free_entry(presence, get_entry(list_pop_front(&presence->pending)));
    while (!list_is_empty(&presence->in_flight))
        free_entry(presence, get_entry(list_pop_front(&presence->in_flight)));
    hash_table_clear(&presence->by_name);
}

static struct presence_entry *find_entry(const struct presence_sync *presence, uint64_t group, uint64_t name) {
    HASH_TABLE_FOR_EACH (entry, &presence->by_name, group, name) {
        struct presence_entry *state = CONTAINER_OF(entry, struct presence_entry, entry);
        if (state->latest.group == group && state->latest.name == name)
            return state;
    }
    return NULL;
}

/* Merges `change` into its name's entry. If allocation fails, publishes it without consulting the peers. */
static void record_change(struct presence_sync *presence, const struct presence_change *change) {
    struct presence_entry *state = find_entry(presence, change->group, change->name);
    if (state == NULL && (state = budget_alloc(sizeof *state, ALLOC_BACKLOG)) != NULL) {
        *state = (struct presence_entry){.is_advertised_online = !change->online};
        list_init(&state->list_node);
        list_append(&presence->pending, &state->list_node);
        hash_table_insert(&presence->by_name, &state->entry, change->group, change->name);
    }
    if (state == NULL) {
        remote_publish_presence(presence->peers->router, change);
        return;
    }
    uint8_t reason = change->online ? state->latest.reason
                                    : change->reason; /* preserves the reason of an in-flight offline change */
    state->latest = *change;
    state->latest.reason = reason;
    state->has_connected |= change->online;
    state->changed_ms = context_now_ms(presence->peers->context);
}

void presence_sync_collect_changes(struct presence_sync *presence) {
    struct presence_changes changes = STAILQ_HEAD_INITIALIZER(changes);
    remote_dequeue_presence(presence->peers->router, &changes);
    for (struct presence_change *change; (change = STAILQ_FIRST(&changes)) != NULL;) {
        STAILQ_REMOVE_HEAD(&changes, next);
        if (!presence->peers->has_left)
            record_change(presence, change);
        presence_change_free(change);
    }
}

/* Sends the change of `state` to the peers in `peer_mask`, and moves it to the in-flight list. */
static void send_change(struct presence_sync *presence, struct presence_entry *state, uint64_t peer_mask) {
    uint8_t timestamp[sizeof presence->barrier_timestamp];
    uint8_t offline_event = state->latest.reason == WIRE__REASON__REPLACED ? PRESENCE_REPLACED : PRESENCE_OFFLINE;
    store_be64(timestamp, presence->barrier_timestamp);
    peers_multicast(presence->peers, peer_mask,
                    &(struct cluster_frame){{state->latest.group, state->latest.name, 0},
                                            CLUSTER_FRAME_PRESENCE,
                                            state->is_advertised_online ? offline_event : PRESENCE_ONLINE,
                                            sizeof timestamp,
                                            timestamp});
    state->is_in_flight = true;
    state->has_connected = false;
    list_remove(&state->list_node);
    list_append(&presence->in_flight, &state->list_node);
}

bool presence_sync_send_changes(struct presence_sync *presence) {
    uint64_t now_ms = context_now_ms(presence->peers->context), peer_mask = presence->peers->connected_mask;
    size_t count = 0;
    presence->barrier_timestamp = ++presence->lamport_clock;
    for (struct list *node = presence->pending.next; node != &presence->pending && count < MAX_NAMES_PER_BARRIER;) {
        struct presence_entry *state = get_entry(node);
        node = node->next;
        if (state->is_advertised_online && state->latest.online) {
            list_remove(&state->list_node);
            free_entry(presence, state);
        } else if (!state->is_advertised_online || now_ms >= state->changed_ms + OFFLINE_DEBOUNCE_MS) {
            send_change(presence, state, peer_mask);
            count++;
        }
    }
    return count > 0;
}

void presence_sync_publish_changes(struct presence_sync *presence) {
    if (list_is_empty(&presence->in_flight))
        return;
    while (!list_is_empty(&presence->in_flight)) {
        struct presence_entry *state = get_entry(list_pop_front(&presence->in_flight));
        struct presence_change change = state->latest;
        change.online = state->is_advertised_online = !state->is_advertised_online;
        if (!state->is_suppressed && !presence->peers->has_left)
            remote_publish_presence(presence->peers->router, &change);
        state->is_in_flight = state->is_suppressed = false;
        if (state->is_advertised_online ? state->latest.online : !state->has_connected)
            free_entry(presence, state);
        else
            list_append(&presence->pending, &state->list_node);
    }
    remote_flush_envelopes(
        presence->peers
            ->router); /* so that these precede any barrier acknowledgement, which may let another node publish */
}

/* Compares the current barrier's Lamport timestamp with the peer's `timestamp`; the node ids break ties. */
static bool is_local_change_earlier(const struct presence_sync *presence, const struct peer *from, uint64_t timestamp) {
    return presence->barrier_timestamp != timestamp ? presence->barrier_timestamp < timestamp
                                                    : memcmp(&presence->peers->self, &from->id, sizeof from->id) < 0;
}

/* Returns whether `from` must not publish the change in `frame`. May also suppress this node's own concurrent
 * change. */
static bool should_veto(struct presence_sync *presence, const struct peer *from, const struct cluster_frame *frame,
                        uint64_t timestamp) {
    bool is_online_event = frame->flags == PRESENCE_ONLINE,
         is_online = remote_is_online(presence->peers->router, frame->address);
    presence_sync_collect_changes(
        presence); /* after reading `is_online`, so that it is valid for a name that has no entry */
    struct presence_entry *state = find_entry(presence, frame->address.group, frame->address.name);
    if (state == NULL)
        return is_online;
    if (!state->is_advertised_online &&
        frame->flags == PRESENCE_REPLACED) /* the name's links on the two nodes overlapped */
        state->is_suppressed = true;
    if (!state->is_in_flight)
        return state->is_advertised_online || !is_online_event;
    if (!state->is_advertised_online)
        return !is_online_event || is_local_change_earlier(presence, from, timestamp);
    state->is_suppressed |= is_online_event || is_local_change_earlier(presence, from, timestamp);
    return false;
}

void presence_sync_handle_frame(struct presence_sync *presence, struct peer *from, const struct cluster_frame *frame) {
    if (frame->flags == PRESENCE_VETO) {
        struct presence_entry *state = find_entry(presence, frame->address.group, frame->address.name);
        if (state != NULL)
            state->is_suppressed = true;
    } else if (frame->length >= sizeof presence->barrier_timestamp) {
        uint64_t timestamp = load_be64(frame->body);
        presence->lamport_clock = MAX(presence->lamport_clock, timestamp);
        if (should_veto(presence, from, frame, timestamp))
            peer_enqueue_required(
                presence->peers, from,
                &(struct cluster_frame){frame->address, CLUSTER_FRAME_PRESENCE, PRESENCE_VETO, 0, NULL});
    }
}

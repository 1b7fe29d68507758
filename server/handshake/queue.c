#include "server/handshake/queue.h"

#include "proto/handshake/resumption.h"
#include "server/handshake/admit.h"
#include "server/session/open.h"

enum { MAX_QUEUED_HELLOS = 2048, COOKIE_PERIOD_MS = 30000, NEW_CLIENT_INTERVAL = 4, REFUSAL_CACHE_MS = 2000 };

/* The cost of a full handshake, in resumptions. A loop iteration has time for at least one full handshake, so it can
 * batch this many resumption responses into one write. */
enum { FULL_HANDSHAKE_COST = 12 };

/* Computes the stateless cookie for `path`, as of `periods_ago` cookie periods ago. A client that returns it has shown
 * that it can receive at that address. */
static void make_cookie(const struct handshakes *handshakes, const struct ip_path *path, uint64_t periods_ago,
                        uint8_t cookie[FRAME_COOKIE_BYTES]) {
    uint8_t bytes[sizeof path->ip + 12] = {'c'};
    store_be16(bytes + 2, path->port);
    store_be64(bytes + 4, context_now_ms(handshakes->context) / COOKIE_PERIOD_MS - periods_ago);
    memcpy(bytes + 12, &path->ip, sizeof path->ip);
    crypto_shorthash_siphashx24(cookie, bytes, sizeof bytes, handshakes->cookie_key);
}

/* Sets `hello->has_cookie` if its cookie is from the current or the previous period. Otherwise leaves the current
 * cookie in `hello->cookie`. */
static void check_cookie(const struct handshakes *handshakes, struct queued_hello *hello) {
    for (uint64_t periods_ago = 2; periods_ago-- > 0 && !hello->has_cookie;) {
        make_cookie(handshakes, &hello->path, periods_ago, hello->cookie);
        hello->has_cookie = sodium_memcmp(hello->cookie, hello->frame + HELLO_COOKIE_OFFSET, FRAME_COOKIE_BYTES) == 0;
    }
}

/* Returns whether the session needs a rekey. Only such rekeys get priority, or a client could starve new clients by
 * rekeying continuously. */
static bool is_rekey_due(const struct sessions *sessions, const struct session_ref *ref) {
    return ref->session->rekey_requested ||
           ref->session->received.blocks_used >= session_get_block_limit(sessions, ref) / 4;
}

/* Returns a hash that is equal for all retransmissions of a UDP HELLO, which must all get the same result. If one were
 * refused and another granted, the client would start over and leave a pending session that counts against its source's
 * limit. */
static uint64_t get_duplicate_tag(const struct queued_hello *hello) {
    return hello->ephemeral ^ prng_mix(hello->source + hello->path.port);
}

static bool is_duplicate_queued(const struct handshakes *handshakes, const struct queued_hello *hello) {
    HASH_TABLE_FOR_EACH (node, &handshakes->hellos_by_ephemeral, hello->ephemeral, 0) {
        const struct queued_hello *other = CONTAINER_OF(node, struct queued_hello, by_ephemeral);
        if (other->tcp_link == NULL && get_duplicate_tag(other) == get_duplicate_tag(hello) &&
            other->size == hello->size &&
            memcmp(other->frame + HELLO_EPHEMERAL_OFFSET, hello->frame + HELLO_EPHEMERAL_OFFSET,
                   MAX(hello->size, (size_t)HELLO_EPHEMERAL_OFFSET) - HELLO_EPHEMERAL_OFFSET) == 0)
            return true;
    }
    return false;
}

static bool was_recently_refused(const struct handshakes *handshakes, const struct queued_hello *hello) {
    const struct refused_hello *last = &handshakes->refused[get_duplicate_tag(hello) % REFUSED_HELLO_SLOTS];
    return last->tag == get_duplicate_tag(hello) >> 32 &&
           (uint32_t)context_now_ms(handshakes->context) - last->refused_ms < REFUSAL_CACHE_MS;
}

/* Rejects `hello` as BUSY or MEMORY_FULL without decrypting it. Over UDP, caches the refusal for its duplicates. */
static void refuse_for_overload(struct handshakes *handshakes, const struct queued_hello *hello) {
    if (hello->tcp_link == NULL && !was_recently_refused(handshakes, hello))
        handshakes->refused[get_duplicate_tag(hello) % REFUSED_HELLO_SLOTS] = (struct refused_hello){
            (uint32_t)(get_duplicate_tag(hello) >> 32), (uint32_t)context_now_ms(handshakes->context)};
    admit_reject(handshakes->sessions, hello,
                 budget_has_headroom(ALLOC_NEW_CLIENT) ? WIRE__REASON__BUSY : WIRE__REASON__MEMORY_FULL);
}

static bool may_enqueue(const struct handshakes *handshakes, const struct queued_hello *hello) {
    struct quota_owner source = source_to_quota_owner(hello->source);
    struct resource_usage usage = {handshakes->context->stats.handshakes_waiting, MAX_QUEUED_HELLOS / 2,
                                   MAX_QUEUED_HELLOS};
    return !was_recently_refused(handshakes, hello) &&
           fair_share_get_charged(&handshakes->by_source, source) <
               context_get_settings(handshakes->context)->pending_per_source &&
           fair_share_may_charge(&handshakes->by_source, source, 1, usage);
}

/* Returns whether `hello` is a rekey for a slot that has no session at the sender's address. A session at another
 * address counts as unknown, so that an attacker cannot probe which ids are in use. */
static bool is_for_unknown_session(const struct sessions *sessions, const struct queued_hello *hello) {
    uint32_t id = frame_read_header(hello->frame).session;
    struct session_ref ref;
    return id != 0 && (!session_find(sessions, id & TABLE_INDEX_MASK, &ref) || link_is_tcp(ref.link) ||
                       !link_is_on_path(ref.link, &hello->path));
}

/* Queues a copy of `hello`, unless it is a duplicate, is for an unknown session, needs a cookie, or exceeds a limit. */
static void enqueue_hello(struct handshakes *handshakes, const struct queued_hello *hello) {
    const struct settings *settings = context_get_settings(handshakes->context);
    uint64_t *queued_count = &handshakes->context->stats.handshakes_waiting;
    struct session_ref rekey_session;
    bool is_rekey = admit_find_rekey_session(handshakes->sessions, hello, &rekey_session);
    bool due = is_rekey && is_rekey_due(handshakes->sessions, &rekey_session);
    if (hello->tcp_link == NULL) {
        if (!is_rekey && is_for_unknown_session(handshakes->sessions, hello))
            open_send_unknown_session(handshakes->sessions, hello->frame, &hello->path);
        /* A client whose address has merely changed responds to that reject with a ping, which migrates its session,
         * and then retries. */
        if (is_rekey ? rekey_session.link->hello_queued
                     : frame_read_header(hello->frame).session != 0 || is_duplicate_queued(handshakes, hello))
            return;
        if (*queued_count >= settings->cookie_backlog && !hello->has_cookie) {
            admit_send_cookie(handshakes->sessions, hello);
            return;
        }
    }
    struct queued_hello *copy = NULL;
    if (due || may_enqueue(handshakes, hello))
        copy = budget_alloc(sizeof *copy, due ? ALLOC_ESSENTIAL : ALLOC_BACKLOG);
    if (copy == NULL || !fair_share_charge(&handshakes->by_source, source_to_quota_owner(hello->source), 1)) {
        budget_free(copy, sizeof *copy);
        refuse_for_overload(handshakes, hello);
        return;
    }
    *copy = *hello;
    STAILQ_INSERT_TAIL(due ? &handshakes->rekey_queue : &handshakes->new_client_queue, copy, next);
    hash_table_insert(&handshakes->hellos_by_ephemeral, &copy->by_ephemeral, copy->ephemeral, 0);
    ++*queued_count;
    if (copy->tcp_link != NULL)
        link_get_tcp_state(copy->tcp_link)->hello = copy;
    else if (is_rekey)
        rekey_session.link->hello_queued = true;
}

void hello_handle_frame(struct handshakes *handshakes, struct link *tcp_link, const struct ip_path *path,
                        const uint8_t *frame, size_t size) {
    const struct registry *registry = sessions_get_registry(handshakes->sessions);
    struct queued_hello hello = {.tcp_link = tcp_link, .path = *path, .size = size};
    memcpy(hello.frame, frame, size);
    hello.source = registry_hash(registry, &path->ip, ip_get_source_prefix_bytes(&path->ip));
    hello.ephemeral = registry_hash(registry, hello.frame + HELLO_EPHEMERAL_OFFSET, KEY_BYTES);
    if (tcp_link == NULL)
        check_cookie(handshakes, &hello);
    bool is_resumption = resumption_is_request(frame);
    if (frame[1] != PROTOCOL_VERSION && !is_resumption)
        admit_reject(handshakes->sessions, &hello, WIRE__REASON__BAD_VERSION);
    else if (is_resumption && (resumption_get_ticket_length(hello.frame) == 0 || frame_read_header(frame).session != 0))
        admit_reject(handshakes->sessions, &hello, WIRE__REASON__BAD_TICKET);
    else if (!is_resumption && size < (tcp_link != NULL ? HELLO_MIN_BYTES : WELCOME_MAX_BYTES))
        admit_reject(handshakes->sessions, &hello, WIRE__REASON__MALFORMED);
    else if (!admit_resend_response(handshakes->sessions, &hello))
        enqueue_hello(handshakes, &hello);
}

void hello_abandon(struct link *tcp_link) {
    struct tcp_link_state *state = link_get_tcp_state(tcp_link);
    if (state->hello != NULL)
        state->hello->abandoned = true;
    state->hello = NULL;
}

static void process_queued_hello(struct handshakes *handshakes, const struct queued_hello *hello) {
    struct session_ref rekey_session;
    uint32_t id = frame_read_header(hello->frame).session;
    if (hello->tcp_link != NULL)
        link_get_tcp_state(hello->tcp_link)->hello = NULL;
    else if (id != 0 && session_find(handshakes->sessions, id & TABLE_INDEX_MASK, &rekey_session))
        rekey_session.link->hello_queued = false;
    if (handshakes->context->state != RUN_SERVING || (hello->tcp_link != NULL && hello->tcp_link->ending))
        return;
    struct sessions *sessions = handshakes->sessions;
    if (handshakes->is_admitting &&
        (id != 0 || (budget_has_headroom(ALLOC_NEW_CLIENT) &&
                     pending_has_capacity(&sessions->shared->pending, sessions_get_settings(sessions), hello->source))))
        admit_handle_hello(handshakes->router, hello);
    else if (!handshakes->is_admitting || !admit_resend_response(sessions, hello))
        refuse_for_overload(handshakes, hello);
}

bool hello_process_queue(struct handshakes *handshakes, uint64_t deadline_ns) {
    uint64_t *queued_count = &handshakes->context->stats.handshakes_waiting;
    for (unsigned cost = 0; *queued_count > 0;) {
        /* A client can keep its rekey due indefinitely, so new clients are guaranteed one in every NEW_CLIENT_INTERVAL
         * dequeues. */
        bool serve_new_client =
            ++handshakes->dequeued_count % NEW_CLIENT_INTERVAL == 0 && !STAILQ_EMPTY(&handshakes->new_client_queue);
        struct hello_queue *queue = serve_new_client || STAILQ_EMPTY(&handshakes->rekey_queue)
                                        ? &handshakes->new_client_queue
                                        : &handshakes->rekey_queue;
        struct queued_hello *hello = STAILQ_FIRST(queue);
        STAILQ_REMOVE_HEAD(queue, next);
        hash_table_remove(&handshakes->hellos_by_ephemeral, &hello->by_ephemeral);
        fair_share_refund(&handshakes->by_source, source_to_quota_owner(hello->source), 1);
        --*queued_count;
        cost += resumption_is_request(hello->frame) ? 1 : FULL_HANDSHAKE_COST;
        if (!hello->abandoned)
            process_queued_hello(handshakes, hello);
        budget_free(hello, sizeof *hello);
        if (cost >= FULL_HANDSHAKE_COST && clock_monotonic_ns() >= deadline_ns)
            break;
    }
    return *queued_count > 0;
}

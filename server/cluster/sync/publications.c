#include "server/cluster/sync/publications.h"

#include <stdlib.h>

#include "proto/wire/publish.h"
#include "server/memory/budget.h"

enum {
    BITS_OFFSET = 2,
    ENTRY_BYTES = 10,
    MAX_ENTRIES_PER_FRAME = 512,
    BLOOM_BYTES = SUBSCRIPTION_BLOOM_WORDS * sizeof(uint64_t)
};

bool publications_init(struct publications *publications, struct peers *peers) {
    static const char label[] =
        "interests"; /* domain separation: shorter than a node id, which the same key also hashes */
    publications->peers = peers;
    publications->local_bloom = calloc(1, sizeof *publications->local_bloom);
    publications->sent_words = calloc(1, BLOOM_BYTES);
    if (publications->local_bloom == NULL || publications->sent_words == NULL)
        return false;
    crypto_generichash(publications->local_bloom->key, TOPIC_KEY_BYTES, (const uint8_t *)label, sizeof label - 1,
                       peers->keys.secret, KEY_BYTES);
    return true;
}

static void free_peer_bloom(struct publications *publications, unsigned slot) {
    if (publications->peer_words[slot] != NULL)
        budget_free(publications->peer_words[slot], BLOOM_BYTES);
    publications->peer_words[slot] = NULL;
}

void publications_destroy(struct publications *publications) {
    for (unsigned slot = 0; slot < MAX_PEERS; slot++)
        free_peer_bloom(publications, slot);
    if (publications->local_bloom != NULL)
        sodium_memzero(publications->local_bloom->key, TOPIC_KEY_BYTES);
    free(publications->local_bloom);
    free(publications->sent_words);
}

void publications_on_peer_connected(struct publications *publications, const struct peer *peer) {
    uint64_t bit = peer_get_bit(publications->peers, peer);
    publications->needs_full_sync |= bit;
    if (publications->has_published) /* the peer may have missed publications while it was disconnected */
        publications->pending_gaps |= bit;
}

void publications_on_peer_disconnected(struct publications *publications, const struct peer *peer) {
    uint64_t keep_mask = ~peer_get_bit(publications->peers, peer);
    free_peer_bloom(publications, peer_get_slot(publications->peers, peer));
    publications->needs_full_sync &= keep_mask;
    publications->synced_peers &= keep_mask;
    publications->unfiltered_peers &= keep_mask;
    publications->pending_gaps &= keep_mask;
}

/* Returns the bitmask of the peers that may have a subscriber for `publication`. */
static uint64_t find_matching_peers(const struct publications *publications,
                                    const struct remote_publication *publication) {
    struct peers *peers = publications->peers;
    struct publication fields;
    struct topic_hashes topic = {.level_count = 0};
    uint64_t matching_mask = peers->connected_mask & (~publications->synced_peers | publications->unfiltered_peers);
    PEERS_FOR_EACH (peer, peers) {
        const uint64_t *bloom_words = publications->peer_words[peer_get_slot(peers, peer)];
        if (bloom_words == NULL)
            continue;
        if (topic.level_count == 0 &&
            !publication_decode(publication->plaintext.data, publication->plaintext.length, &fields))
            return 0;
        if (topic.level_count == 0)
            topic_hashes_init(&topic, publications->local_bloom->key, publication->publisher.group, fields.topic);
        if (subscription_bloom_may_match(bloom_words, &topic))
            matching_mask |= peer_get_bit(peers, peer);
    }
    return matching_mask;
}

void publications_send(struct publications *publications, const struct remote_publication *publication) {
    struct peers *peers = publications->peers;
    const struct cluster_frame frame = {publication->publisher, CLUSTER_FRAME_PUBLICATION, publication->flags,
                                        (uint16_t)publication->plaintext.length, NULL};
    uint64_t matching_mask = find_matching_peers(publications, publication);
    publications->has_published = true;
    PEERS_FOR_EACH (peer, peers) {
        if (!(matching_mask & peer_get_bit(peers, peer)))
            continue;
        uint8_t *body =
            peer_try_enqueue(peers, peer, &frame, (struct quota_owner){frame.address.group, frame.address.name});
        if (body != NULL)
            memcpy(body, publication->plaintext.data, frame.length);
        else
            publications->pending_gaps |= peer_get_bit(peers, peer);
        peers->context->stats.backplane_publications += body != NULL;
    }
}

void publications_send_gaps(struct publications *publications) {
    struct peers *peers = publications->peers;
    if (remote_test_and_clear_gap(peers->router))
        publications->pending_gaps = peers->connected_mask;
    peers_multicast(peers, publications->pending_gaps & peers->connected_mask,
                    &(struct cluster_frame){.kind = CLUSTER_FRAME_PUBLICATION});
    publications->pending_gaps = 0;
}

void publications_handle_frame(struct publications *publications, const struct cluster_frame *frame) {
    struct router *router = publications->peers->router;
    if (frame->length == 0)
        remote_report_gap(router);
    else
        remote_deliver_publication(
            router, &(struct remote_publication){frame->address, frame->flags, {frame->body, frame->length}});
}

/* A buffer of Bloom filter words for the peers in `peer_mask`. */
struct bloom_update {
    struct publications *publications;
    uint64_t peer_mask;
    bool has_entries;
    uint16_t length;
    uint8_t entries[MAX_ENTRIES_PER_FRAME * ENTRY_BYTES];
};

static void flush_update(struct bloom_update *update) {
    if (update->length > 0)
        peers_multicast(update->publications->peers, update->peer_mask,
                        &(struct cluster_frame){
                            .kind = CLUSTER_FRAME_BLOOM_UPDATE, .length = update->length, .body = update->entries});
    update->length = 0;
}

static void append_word(struct bloom_update *update, size_t word_index, uint64_t bits) {
    store_be16(update->entries + update->length, (uint16_t)word_index);
    store_be64(update->entries + update->length + BITS_OFFSET, bits);
    update->has_entries = true;
    if ((update->length += ENTRY_BYTES) == sizeof update->entries)
        flush_update(update);
}

static void append_word_if_changed(void *context, size_t word_index, uint64_t bits) {
    struct bloom_update *update = context;
    if (update->publications->sent_words[word_index] != bits)
        append_word(update, word_index, update->publications->sent_words[word_index] = bits);
}

bool publications_send_bloom_updates(struct publications *publications) {
    if (!publications->local_bloom->has_changed && publications->needs_full_sync == 0)
        return false;
    uint64_t all_peers = publications->peers->connected_mask;
    struct bloom_update update = {.publications = publications,
                                  .peer_mask = all_peers & ~publications->needs_full_sync};
    subscription_bloom_collect_changes(publications->local_bloom, append_word_if_changed, &update);
    flush_update(&update);
    update.peer_mask = all_peers & publications->needs_full_sync;
    for (size_t word_index = 0; update.peer_mask != 0 && word_index < SUBSCRIPTION_BLOOM_WORDS; word_index++)
        if (publications->sent_words[word_index] != 0)
            append_word(&update, word_index, publications->sent_words[word_index]);
    flush_update(&update);
    publications->needs_full_sync = 0;
    return update.has_entries || update.peer_mask != 0;
}

void publications_handle_bloom_update(struct publications *publications, const struct peer *from,
                                      const struct cluster_frame *frame) {
    uint64_t **bloom_words = &publications->peer_words[peer_get_slot(publications->peers, from)];
    if (*bloom_words == NULL && (*bloom_words = budget_alloc(BLOOM_BYTES, ALLOC_BACKLOG)) != NULL)
        memset(*bloom_words, 0, BLOOM_BYTES);
    if (*bloom_words == NULL) {
        publications->unfiltered_peers |= peer_get_bit(publications->peers, from);
        return;
    }
    for (size_t offset = 0; offset + ENTRY_BYTES <= frame->length; offset += ENTRY_BYTES)
        (*bloom_words)[load_be16(frame->body + offset) % SUBSCRIPTION_BLOOM_WORDS] =
            load_be64(frame->body + offset + BITS_OFFSET);
}

void publications_on_barrier(struct publications *publications, const struct peer *from) {
    publications->synced_peers |= peer_get_bit(publications->peers, from);
}

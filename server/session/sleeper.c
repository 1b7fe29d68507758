#include "server/session/sleeper.h"

#include "server/session/emit.h"
#include "server/session/last_record.h"
#include "server/session/lifecycle.h"
#include "server/session/path.h"
#include "server/session/renewal.h"
#include "server/session/report.h"
#include "server/session/transient_state.h"

enum { BITMAP_GROWTH_WORDS = 512 };

/* Sets the bit for `link_index`, growing the bitmap if necessary. If out of memory, the sweep keeps visiting the
 * link. */
static void set_asleep_bit(struct sessions *sessions, uint32_t link_index) {
    struct asleep_bitmap *bitmap = &sessions->asleep;
    if (link_index / 64 >= bitmap->word_count) {
        size_t word_count = roundup(link_index / 64 + 1, (size_t)BITMAP_GROWTH_WORDS);
        uint64_t *bits = budget_alloc(word_count * sizeof *bits, ALLOC_BACKLOG);
        if (bits == NULL)
            return;
        memset(bits, 0, word_count * sizeof *bits);
        if (bitmap->bits != NULL) {
            memcpy(bits, bitmap->bits, bitmap->word_count * sizeof *bits);
            budget_free(bitmap->bits, bitmap->word_count * sizeof *bits);
        }
        *bitmap = (struct asleep_bitmap){bits, word_count};
    }
    bitmap->bits[link_index / 64] |= UINT64_C(1) << link_index % 64;
}

bool sleeper_mark_asleep_if_idle(struct sessions *sessions, uint32_t link_index) {
    struct link *link = transport_get_link(sessions->transport, link_index);
    if (link_get_idle_ms(sessions, link) < sessions_get_settings(sessions)->awake_ms)
        return false;
    struct session_ref ref = session_get(sessions, link->session);
    report_last_record(sessions, link);
    link_set_asleep(sessions, link);
    sessions->context->stats.sleepers_asleep++;
    set_asleep_bit(sessions, link_index);
    if (transient_state_has_held_records(sessions, &ref)) {
        transient_state_discard_records(sessions, &ref, transient_state_find(sessions, &ref));
        transient_state_free_if_empty(sessions, &ref);
    }
    return true;
}

void sleeper_mark_awake(struct sessions *sessions, uint32_t link_index) {
    struct link *link = transport_get_link(sessions->transport, link_index);
    link->asleep = false;
    link->last_received_tick = transport_get_tick(sessions->transport);
    link->send_credit = 0;
    sessions->context->stats.sleepers_asleep--;
    if (link_index / 64 < sessions->asleep.word_count)
        sessions->asleep.bits[link_index / 64] &= ~(UINT64_C(1) << link_index % 64);
}

bool sleeper_begin_wake(struct sessions *sessions, const struct session_ref *ref) {
    renewal_apply(sessions, &ref->link->identity);
    Wire__Reason reason = session_check_authorization(sessions, ref->link->identity, session_get_data_suite(ref));
    if (reason != 0) {
        session_close(sessions, ref, reason);
        return false;
    }
    renewal_send_profile(sessions, ref);
    if (!ref->link->rekey_requested)
        return true;
    /* Send the challenge first, while the send credit covers it: Renew and the response to this record may not both
     * fit. */
    if (!ref->link->path_validated && !transient_state_has_held_records(sessions, ref))
        path_send_challenge(sessions, ref);
    emit_control(sessions, ref, CONTROL(RENEW, .renew = &(Wire__Empty)WIRE__EMPTY__INIT), SEND_CLASS_RESPONSE);
    return true;
}

uint32_t sleepers_find_next_awake_link(const struct sessions *sessions, uint32_t start_index) {
    const struct asleep_bitmap *bitmap = &sessions->asleep;
    for (;;) {
        while (start_index / 64 < bitmap->word_count && ~bitmap->bits[start_index / 64] >> start_index % 64 == 0)
            start_index = (start_index | 63) + 1;
        start_index = table_find_next(&sessions->transport->links, start_index);
        if (start_index / 64 >= bitmap->word_count || !(bitmap->bits[start_index / 64] >> start_index % 64 & 1))
            return start_index;
        uint64_t awake_bits = ~bitmap->bits[start_index / 64] >> start_index % 64;
        start_index += awake_bits != 0 ? (uint32_t)__builtin_ctzll(awake_bits) : 0;
    }
}

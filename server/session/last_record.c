#include "server/session/last_record.h"

/* A link that is asleep holds 30 bits of wall-clock ticks, which wrap after 397 days. */
constexpr uint64_t WALL_TICK_MASK = (UINT64_C(1) << 30) - 1;
static_assert(WALL_TICK_MASK >> 16 == LINK_MAX_SEND_CREDIT,
              "link.last_received_tick and link.send_credit hold 30 bits together");

/* A longer gap between two sweep ticks is a suspension. Records may be read for this long after the earlier tick. */
constexpr uint64_t MIN_SUSPENSION_MS = 60'000;

static struct suspension get_last_suspension(const struct sessions *sessions) {
    uint64_t now_ms = context_now_ms(sessions->context), checked_ms = sessions->suspension.checked_ms;
    if (now_ms - checked_ms <= MIN_SUSPENSION_MS)
        return sessions->suspension;
    return (struct suspension){.start_ms = checked_ms + MIN_SUSPENSION_MS, .end_ms = now_ms};
}

void sessions_detect_suspension(struct sessions *sessions) {
    sessions->suspension = get_last_suspension(sessions);
    sessions->suspension.checked_ms = context_now_ms(sessions->context);
}

/* Returns the idle time of a link that is not asleep. `link->last_received_tick` wraps after 35 minutes, so a time that
 * appears to fall inside a suspension is counted back from the start of the suspension. */
static uint64_t get_awake_idle_ms(const struct sessions *sessions, const struct link *link) {
    struct suspension suspension = get_last_suspension(sessions);
    uint64_t now_ms = context_now_ms(sessions->context),
             idle_ms = transport_get_elapsed_ms(sessions->transport, link->last_received_tick);
    if (idle_ms <= now_ms - suspension.end_ms)
        return idle_ms;
    uint64_t ticks_before_start = (uint16_t)(suspension.start_ms / LINK_TICK_MS - link->last_received_tick);
    return now_ms - suspension.start_ms + ticks_before_start * LINK_TICK_MS;
}

uint64_t link_get_idle_ms(const struct sessions *sessions, const struct link *link) {
    if (!link->asleep)
        return get_awake_idle_ms(sessions, link);
    uint64_t record_tick = (uint64_t)link->send_credit << 16 | link->last_received_tick;
    uint64_t idle_ticks = (clock_wall_us() / 1000 / LINK_TICK_MS - record_tick) & WALL_TICK_MASK;
    bool clock_stepped_back = idle_ticks > WALL_TICK_MASK / 2;
    return MAX(clock_stepped_back ? 0 : idle_ticks * LINK_TICK_MS, sessions_get_settings(sessions)->awake_ms);
}

void link_set_asleep(const struct sessions *sessions, struct link *link) {
    uint64_t record_tick = (clock_wall_us() / 1000 - get_awake_idle_ms(sessions, link)) / LINK_TICK_MS;
    link->asleep = true;
    link->last_received_tick = (uint16_t)record_tick;
    link->send_credit = record_tick >> 16 & LINK_MAX_SEND_CREDIT;
}

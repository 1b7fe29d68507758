#include "server/admin/last_seen_refresh.h"

#include "server/events/events.h"

enum { REFRESH_INTERVAL_MS = 3600 * 1000, PAGE_INTERVAL_MS = 20, PAGE_CLIENTS = 128 };

static void refresh_next_page(uv_timer_t *timer) {
    struct last_seen_refresh *refresh = timer->data;
    struct relay_client clients[PAGE_CLIENTS];
    size_t count = relay_list_clients(refresh->node->relay, &refresh->cursor, clients, PAGE_CLIENTS);
    for (size_t i = 0; i < count; i++)
        events_record_last_seen(name_hash(clients[i].group, clients[i].name), clients[i].idle_ms, NULL);
    bool is_complete = refresh->cursor == RELAY_LIST_END;
    refresh->cursor = is_complete ? 0 : refresh->cursor;
    uv_timer_start(timer, refresh_next_page, is_complete ? REFRESH_INTERVAL_MS : PAGE_INTERVAL_MS, 0);
}

void last_seen_refresh_start(struct last_seen_refresh *refresh, uv_loop_t *loop, struct node *node) {
    if (!node->config->settings.events_last_seen)
        return;
    refresh->node = node;
    uv_timer_init(loop, &refresh->timer);
    refresh->timer.data = refresh;
    uv_timer_start(&refresh->timer, refresh_next_page, REFRESH_INTERVAL_MS, 0);
}

void last_seen_refresh_stop(struct last_seen_refresh *refresh) {
    if (refresh->node != NULL)
        uv_close((uv_handle_t *)&refresh->timer, NULL);
}

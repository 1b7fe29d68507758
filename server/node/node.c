#include "server/node/node.h"

#include <unistd.h>

#include "common/clock.h"
#include "server/base/directory.h"
#include "server/base/log.h"
#include "server/config/revocations.h"
#include "server/store/options.h"
#include "server/store/state_files.h"

enum { TICKET_POLL_MS = 250 };

/* Timer callback. If the ticket keys were rotated, perhaps by another node, rechecks the sessions so that resumed ones
 * end. Then maintains the ticket key file. */
static void maintain_tickets(uv_timer_t *timer) {
    struct node *node = timer->data;
    uint64_t epoch = node->tickets.epoch;
    if (epoch != node->ticket_epoch)
        relay_set_config(node->relay, node->config);
    node->ticket_epoch = epoch;
    ticket_file_maintain(&node->ticket_file);
}

/* Loads the ticket keys. Must run before the sockets open, or the first clients to reconnect could not resume. */
static void load_tickets(struct node *node) {
    tickets_init(&node->tickets);
    node->ticket_file = (struct ticket_file){.directory = node->directory, .tickets = &node->tickets};
    ticket_file_load(&node->ticket_file, node->config->settings.tickets);
    node->ticket_epoch = node->tickets.epoch;
    node->config->tickets = &node->tickets;
}

static void replicate_manifest(struct node *node) {
    struct manifest manifest;
    if (node->store != nullptr && state_files_are_replicated(&node->config->settings) &&
        manifest_read(node->directory, &manifest, &(struct error){}))
        store_set_manifest(node->store, &manifest);
}

/* Appends the revocations that were removed from the file while this relay ran, and replaces `*list` by the saved list.
 * If that fails, the manifest stops the next start. With a backplane, node_updates.c saves them. */
static void save_lost_revocations(const struct node *node, struct revocations **list) {
    if (node->cluster != nullptr || !revocations_need_saving(*list))
        return;
    struct error error = {"another command is changing the directory; reload again"};
    int lock_fd = directory_try_write_lock(directory_get_state_directory(node->directory));
    if (lock_fd >= 0) {
        struct revocations *saved =
            revocations_merge_updates(node->directory, *list, &(struct revocation_batch){}, true, &error);
        close(lock_fd);
        if (saved != nullptr) {
            revocations_release(*list);
            *list = saved;
        }
    }
    log_message(LOG_LEVEL_WARNING, "the file revoked has lost revocations, which stay in force; %s%s",
                error.text[0] == '\0' ? "they were written back" : "they were not written back: ", error.text);
}

bool node_start(struct node *node, uv_loop_t *loop, struct error *error) {
    const struct settings *settings = &node->config->settings;
    node->started_us = clock_wall_us();
    load_tickets(node);
    if (settings_have_backplane(settings) && (node->cluster = cluster_new(node->directory, settings, error)) == NULL)
        return false;
    if (settings_should_open_store(settings)) {
        struct store_options options = store_options_from_settings(settings, node->directory);
        node->store = store_open(&options, error);
        if (node->store == NULL)
            return false;
        store_set_revocations(node->store, node->config);
    }
    state_files_record(node->directory, node->config);
    replicate_manifest(node);
    const struct remote_handlers *remote = node->cluster != NULL ? cluster_get_handlers(node->cluster) : NULL;
    node->relay = relay_start(loop, node->config, node->store, remote, error);
    if (node->relay == NULL)
        return false;
    uv_timer_init(loop, &node->ticket_timer);
    node->ticket_timer.data = node;
    uv_timer_start(&node->ticket_timer, maintain_tickets, TICKET_POLL_MS, TICKET_POLL_MS);
    if (node->cluster == NULL)
        return true;
    node_updates_start(node, loop);
    return cluster_start(node->cluster, error);
}

/* Publishes `config` to the workers and the store, takes ownership of it, and frees the previous snapshot. */
static void apply_config(struct node *node, struct config_snapshot *config) {
    config->tickets = &node->tickets;
    relay_set_config(node->relay, config);
    if (node->store != NULL)
        store_set_revocations(node->store, config);
    config_free(node->config);
    node->config = config;
    log_set_json(config->settings.log_json);
    if (node->store != NULL)
        store_reload_settings(node->store, &config->settings);
    replicate_manifest(node);
}

static bool record_reload_failure(struct node *node, const struct error *error) {
    log_message(LOG_LEVEL_ERROR, "reload failed, so the previous configuration stays in effect: %s", error->text);
    node->reload_failure_count++;
    node->last_reload_failed = true;
    return false;
}

bool node_reload(struct node *node, struct error *error) {
    struct config_snapshot *config = config_load(node->directory, node->overrides, node->config, error);
    /* Even if the reload failed, so that an error in another file does not delay a key rotation. */
    ticket_file_load(&node->ticket_file, (config != NULL ? config : node->config)->settings.tickets);
    if (config == NULL)
        return record_reload_failure(node, error);
    save_lost_revocations(node, &config->revocations);
    state_files_record(node->directory, config);
    apply_config(node, config);
    log_message(LOG_LEVEL_INFO, "reloaded; authorities: %zu, relay keys: %zu, revoked names: %zu",
                config->authorities.count, config->relay_key_count, revocations_get_count(config->revocations));
    node->reload_count++;
    node->last_reload_failed = false;
    return true;
}

bool node_apply_revocations(struct node *node, struct revocations *revocations, struct error *error) {
    struct config_snapshot *config = config_copy_with_revocations(node->config, revocations, error);
    if (config == NULL)
        return record_reload_failure(node, error);
    bool changed = revocations_get_digest(revocations) != revocations_get_digest(node->config->revocations);
    apply_config(node, config);
    if (changed)
        log_message(LOG_LEVEL_INFO, "reloaded the revocations; revoked names: %zu", revocations_get_count(revocations));
    return true;
}

/* Reads no other file, so that an error in one cannot delay a revocation. */
bool node_reload_revocations(struct node *node, struct error *error) {
    struct revocations *revocations = revocations_reload(node->directory, node->config->revocations, error);
    return revocations != NULL ? node_apply_revocations(node, revocations, error) : record_reload_failure(node, error);
}

bool node_reload_renewals(struct node *node, struct error *error) {
    struct config_snapshot *config = config_reload_renewals(node->directory, node->config, error);
    if (config == NULL)
        return record_reload_failure(node, error);
    if (config->renewals != node->config->renewals)
        log_message(LOG_LEVEL_INFO, "reloaded the renewals; renewed credentials: %zu",
                    renewals_get_count(config->renewals));
    apply_config(node, config);
    return true;
}

void node_stop(struct node *node) {
    if (node->relay != NULL && node->cluster != NULL) {
        node_updates_stop(node);
        relay_stop_reading(node->relay);
        if (node->store != NULL)
            store_step_down(node->store);
        cluster_leave(node->cluster, node->relay, node->config->settings.drain_timeout_ms);
    }
    if (node->relay != NULL) {
        uv_close((uv_handle_t *)&node->ticket_timer, NULL);
        relay_stop(node->relay);
        ticket_file_maintain(&node->ticket_file);
        struct revocations *list = revocations_retain(node->config->revocations);
        save_lost_revocations(node, &list);
        revocations_release(list);
    }
    node->relay = NULL;
}

void node_free(struct node *node) {
    if (node->ticket_file.tickets != NULL)
        tickets_destroy(&node->tickets);
    cluster_free(node->cluster);
    store_close(node->store);
    config_free(node->config);
}

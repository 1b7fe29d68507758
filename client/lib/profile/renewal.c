/* Profile renewal: reassembles a renewed profile from the relay, validates it with a trial handshake on the open link,
 * and passes it to the application. */
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/connection/client.h"
#include "client/lib/profile/state.h"
#include "common/textfile.h"
#include "proto/identity/profile_renewal.h"

/* Exists from the first fragment until the relay responds to the trial handshake. */
struct pending_renewal {
    struct profile_renewal reassembly;
    struct profile profile;
    struct endpoint_trial trial;
    bool trial_started;
};

struct renewal_module {
    struct module module;
    struct pending_renewal *pending;
    uint64_t rejected_us; /* the renewal rejected on this link; over UDP the relay keeps resending it */
};

static struct renewal_module *get_renewal_module(struct module *module) {
    return CONTAINER_OF(module, struct renewal_module, module);
}

static void free_pending_renewal(struct renewal_module *renewal_module) {
    if (renewal_module->pending != NULL)
        sodium_memzero(renewal_module->pending, sizeof *renewal_module->pending);
    free(renewal_module->pending);
    renewal_module->pending = NULL;
}

static bool may_persist_profile(const struct throng *client) {
    return client->saves_profile || state_has_file(client);
}

/* Formats `profile` as text and returns the length. Omits the secret key if that came from a separate key file. */
static size_t format_profile(const struct profile *profile, char text[PROFILE_TEXT_MAX]) {
    struct profile exported = *profile;
    exported.has_key &= !exported.has_separate_key;
    size_t length = profile_format(&exported, text);
    sodium_memzero(&exported, sizeof exported);
    return length;
}

/* Adds `fragment`, and starts the trial once the profile is complete. A fragment that arrives during a trial is
 * dropped; the relay resends it when it sees that the client's profile is out of date. */
static void handle_fragment(struct renewal_module *renewal_module, const Wire__ProfilePart *fragment) {
    struct throng *client = renewal_module->module.client;
    if (client_get_endpoint(client) == NULL || fragment->renewed_us == renewal_module->rejected_us ||
        (renewal_module->pending == NULL &&
         (renewal_module->pending = calloc(1, sizeof *renewal_module->pending)) == NULL))
        return;
    struct pending_renewal *pending = renewal_module->pending;
    if (pending->trial_started || !profile_renewal_add_fragment(&pending->reassembly, fragment))
        return;
    if (!profile_renewal_apply(&pending->reassembly, &client->profile, &pending->profile)) {
        free_pending_renewal(renewal_module);
        return;
    }
    sodium_memzero(&pending->profile.key, sizeof pending->profile.key);
    pending->trial = (struct endpoint_trial){&pending->profile.signed_credential, pending->profile.relay_key,
                                             .unsaved = !may_persist_profile(client)};
    pending->trial_started = true;
    endpoint_start_trial(client->endpoint, &pending->trial);
}

/* Switches to the renewed `profile`, saves it to the state file if there is one, and emits THRONG_EVENT_RENEWED. */
static void install_profile(struct throng *client, struct profile *profile) {
    char text[PROFILE_TEXT_MAX], expiry_text[CREDENTIAL_TIME_BYTES];
    struct error message;
    profile->key = client->profile.key;
    connect_set_profile(client, profile);
    bool saved = state_save_profile(client, &message);
    client->options.unsaved = !saved || !may_persist_profile(client);
    if (saved)
        error_format(&message, "the profile was renewed until %s",
                     credential_format_time(profile->credential.expires_s, expiry_text));
    else
        error_prefix(&message, "the profile was renewed, but is not saved");
    size_t length = format_profile(&client->profile, text);
    client_emit_event(client, (struct throng_event){.type = THRONG_EVENT_RENEWED,
                                                    .status = saved ? THRONG_OK : THRONG_ERR_INVALID,
                                                    .text = message.text,
                                                    .payload = text,
                                                    .length = length});
    sodium_memzero(text, length);
}

static bool on_event(struct module *module, const struct endpoint_event *event) {
    struct renewal_module *renewal_module = get_renewal_module(module);
    if (event->type == ENDPOINT_PROFILE_PART) {
        handle_fragment(renewal_module, event->profile_part);
    } else if (event->type == ENDPOINT_TRIAL_DONE) {
        if (event->refusal == NULL)
            install_profile(module->client, &renewal_module->pending->profile);
        else
            renewal_module->rejected_us = renewal_module->pending->reassembly.renewed_us;
        free_pending_renewal(renewal_module);
    }
    return false;
}

static void on_disconnect(struct module *module, const struct client_error *error) {
    (void)error;
    free_pending_renewal(get_renewal_module(module));
    get_renewal_module(module)->rejected_us = 0;
}

/* Lingers while a renewal is pending; otherwise a program that sends one message and exits would never save it. */
static uint64_t on_iteration(struct module *module, uint64_t now_ms) {
    (void)now_ms;
    if (get_renewal_module(module)->pending != NULL && may_persist_profile(module->client))
        client_request_linger(module->client);
    return UINT64_MAX;
}

static void on_free(struct module *module) {
    free_pending_renewal(get_renewal_module(module));
    free(get_renewal_module(module));
}

static const struct module_ops renewal_ops = {on_event, on_disconnect, on_iteration, on_free};

void renewal_attach(struct throng *client) {
    struct renewal_module *renewal_module =
        client_find_module(client, &renewal_ops) == NULL ? calloc(1, sizeof *renewal_module) : NULL;
    if (renewal_module != NULL)
        client_attach_module(client, &renewal_module->module, &renewal_ops);
}

enum throng_status throng_save_profile(const struct throng *client, const char *path, struct throng_error *error) {
    char text[PROFILE_TEXT_MAX];
    struct error cause = {"the client has been freed"};
    bool saved = !client->freed &&
                 textfile_write(path, text, format_profile(&client->profile, text), 0600, TEXTFILE_REPLACE, &cause);
    sodium_memzero(text, sizeof text);
    return saved ? THRONG_OK : client_return_error(THRONG_ERR_INVALID, &cause, error);
}

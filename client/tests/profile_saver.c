/* profile_saver PROFILE KEY OUTPUT: a gateway that waits for its renewed profile, prints it, saves it and exits. */
#include <poll.h>
#include <stdio.h>

#include "client/throng.h"

struct saver_state {
    const char *output_path;
    bool saved, closed;
};

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    struct saver_state *state = user;
    if (event->type == THRONG_EVENT_CONNECTED || event->type == THRONG_EVENT_DISCONNECTED)
        fputs(event->type == THRONG_EVENT_CONNECTED ? "connected\n" : "dropped\n", stderr);
    if (event->type == THRONG_EVENT_RENEWED) {
        fwrite(event->payload, 1, event->length, stdout);
        state->saved = throng_save_profile(client, state->output_path, NULL) == THRONG_OK;
        throng_close(client);
    }
    state->closed |= event->type == THRONG_EVENT_CLOSED;
}

int main(int argc, char **argv) {
    struct throng_profile *profile;
    struct throng *client;
    struct saver_state state = {.output_path = argv[argc - 1]};
    if (argc != 4 || throng_profile_load(argv[1], argv[2], &profile, NULL) != THRONG_OK)
        return 2;
    enum throng_status status = throng_new(NULL, profile, on_event, &state, &client);
    throng_profile_free(profile);
    if (status != THRONG_OK)
        return 2;
    throng_set(client, THRONG_OPTION_GATEWAY, 1);
    throng_set(client, THRONG_OPTION_SAVES_PROFILE, 1);
    state.closed = throng_start(client) != THRONG_OK;
    while (!state.closed) {
        poll(&(struct pollfd){.fd = throng_fd(client), .events = POLLIN}, 1, throng_timeout(client));
        throng_process(client);
    }
    throng_free(client);
    return !state.saved;
}

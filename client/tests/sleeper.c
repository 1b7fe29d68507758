/* A sleeper made with libthrong, for tests/e2e/protocol/test_sleepers.py:  sleeper PROFILE RELAY PEER
 * It wakes for each character of its input: 's' sends a message, and 'w' calls throng_wake. It prints its events. */
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "client/throng.h"

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)client;
    (void)user;
    if (event->type == THRONG_EVENT_CONNECTED)
        puts("connected");
    else if (event->type == THRONG_EVENT_DISCONNECTED)
        printf("disconnected %s\n", event->reason);
    else if (event->type == THRONG_EVENT_DELIVERED)
        puts("delivered");
    else if (event->type == THRONG_EVENT_MESSAGE)
        printf("got %.*s\n", (int)event->length, (const char *)event->payload);
    fflush(stdout);
}

int main(int argc, char **argv) {
    struct throng_profile *profile;
    struct throng *client;
    struct throng_address peer;
    if (argc != 4 || throng_profile_load(argv[1], NULL, &profile, NULL) != THRONG_OK ||
        throng_new(NULL, profile, on_event, NULL, &client) != THRONG_OK)
        return 2;
    throng_profile_free(profile);
    bool ok = throng_set(client, THRONG_OPTION_SLEEPER, 1) == THRONG_OK &&
              throng_set(client, THRONG_OPTION_PORT, 0) == THRONG_OK &&
              throng_set(client, THRONG_OPTION_READ_MAIL, 4) == THRONG_OK &&
              throng_set_relay(client, argv[2], NULL) == THRONG_OK &&
              throng_address_parse(client, argv[3], &peer, NULL) == THRONG_OK && throng_start(client) == THRONG_OK;
    while (ok) {
        struct pollfd poll_fds[] = {{.fd = STDIN_FILENO, .events = POLLIN},
                                    {.fd = throng_fd(client), .events = POLLIN}};
        char command = 0;
        poll(poll_fds, 2, throng_timeout(client));
        if (poll_fds[0].revents != 0 && read(STDIN_FILENO, &command, 1) != 1)
            break;
        if (command == 's')
            ok = throng_send(client, peer, "reading", 7, THRONG_SEND_RETRY, 0) == THRONG_OK;
        else if (command == 'w')
            throng_wake(client);
        throng_process(client);
    }
    throng_free(client);
    return !ok;
}

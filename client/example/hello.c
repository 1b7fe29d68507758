/* Sends one message and waits for its acknowledgement, using a poll(2) loop.
 *
 *     cc hello.c $(pkg-config --cflags --libs throng) -o hello
 *     ./hello alice.profile bob 'hello, bob' */
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <throng.h>

struct send_result {
    bool delivered, closed;
};

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    struct send_result *result = user;
    if (event->status != THRONG_OK)
        fprintf(stderr, "%s\n", event->text);
    result->delivered |= event->type == THRONG_EVENT_DELIVERED;
    result->closed |= event->type == THRONG_EVENT_CLOSED;
    if (event->type == THRONG_EVENT_DELIVERED || event->type == THRONG_EVENT_UNDELIVERED ||
        event->type == THRONG_EVENT_UNCONFIRMED)
        throng_close(client);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: hello PROFILE NAME[:PORT] TEXT\n", stderr);
        return 2;
    }
    struct send_result result = {false, false};
    struct throng_error error = {""};
    struct throng_profile *profile = NULL;
    struct throng *client = NULL;
    struct throng_address destination;
    enum throng_status status = throng_profile_load(argv[1], NULL, &profile, &error);
    if (status == THRONG_OK)
        status = throng_new(NULL, profile, on_event, &result, &client);
    throng_profile_free(profile);
    if (status == THRONG_OK)
        status = throng_address_parse(client, argv[2], &destination, &error);
    if (status == THRONG_OK)
        status = throng_send(client, destination, argv[3], strlen(argv[3]), 0, 0);
    if (status == THRONG_OK)
        status = throng_start(client);
    if (status != THRONG_OK)
        fprintf(stderr, "%s\n", error.text[0] != '\0' ? error.text : throng_status_text(status));

    while (status == THRONG_OK && !result.closed) {
        poll(&(struct pollfd){.fd = throng_fd(client), .events = POLLIN}, 1, throng_timeout(client));
        throng_process(client);
    }
    throng_free(client);
    return result.delivered ? 0 : 1;
}

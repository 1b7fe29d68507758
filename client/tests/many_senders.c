/* many_senders DIRECTORY CLIENTS ADDRESS MESSAGES BYTES: connects the clients of DIRECTORY/c0.profile and so on, and
 * then each sends MESSAGES messages of BYTES bytes to ADDRESS. A message starts with its sender's name. Exits 0 if all
 * were delivered. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <uv.h>

#include "client/throng.h"

enum { MAX_CLIENTS = 10000, MAX_CONCURRENT_CONNECTS = 32 };

static struct throng *clients[MAX_CLIENTS];
static struct throng_address destination;
static const char *profile_directory, *destination_text;
static size_t client_count, messages_per_client, payload_bytes, started_count, connected_count, delivered_count;

static void require(bool condition, const char *text) {
    if (!condition) {
        fprintf(stderr, "%s\n", text);
        exit(1);
    }
}

static void send_all(void) {
    static char payload[THRONG_MAX_PAYLOAD];
    for (size_t i = 0; i < client_count * messages_per_client; i++) {
        struct throng *client = clients[i % client_count];
        memcpy(memset(payload, ' ', payload_bytes), throng_name(client), strlen(throng_name(client)));
        require(throng_send(client, destination, payload, payload_bytes, THRONG_SEND_RETRY, i) == THRONG_OK,
                "cannot send");
    }
}

static void start_next_client(void);

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)client, (void)user;
    require(event->status == THRONG_OK, event->text);
    if (event->type == THRONG_EVENT_CONNECTED && ++connected_count == client_count)
        send_all();
    else if (event->type == THRONG_EVENT_CONNECTED)
        start_next_client();
    else if (event->type == THRONG_EVENT_DELIVERED && ++delivered_count == client_count * messages_per_client)
        for (size_t i = 0; i < client_count; i++)
            throng_free(clients[i]);
}

static void start_next_client(void) {
    if (started_count == client_count)
        return;
    char path[4096];
    struct throng_profile *profile;
    struct throng_error error = {"cannot start a client"};
    struct throng **client = &clients[started_count];
    snprintf(path, sizeof path, "%s/c%zu.profile", profile_directory, started_count++);
    require(throng_profile_load(path, NULL, &profile, &error) == THRONG_OK &&
                throng_new(uv_default_loop(), profile, on_event, NULL, client) == THRONG_OK &&
                throng_address_parse(*client, destination_text, &destination, &error) == THRONG_OK &&
                throng_start(*client) == THRONG_OK,
            error.text);
    throng_profile_free(profile);
}

int main(int argc, char **argv) {
    require(argc == 6, "usage: many_senders DIRECTORY CLIENTS ADDRESS MESSAGES BYTES");
    profile_directory = argv[1];
    client_count = strtoul(argv[2], NULL, 10);
    destination_text = argv[3];
    messages_per_client = strtoul(argv[4], NULL, 10);
    payload_bytes = strtoul(argv[5], NULL, 10);
    require(client_count <= MAX_CLIENTS && payload_bytes <= THRONG_MAX_PAYLOAD, "too many clients, or too many bytes");
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    for (int i = 0; i < MAX_CONCURRENT_CONNECTS; i++)
        start_next_client();
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    return delivered_count == client_count * messages_per_client ? 0 : 1;
}

/* gateway_sender PROFILE PORTS ADDRESS: each of a gateway's ports sends its own number to ADDRESS, once.
 * Exits 0 if all were delivered. */
#include <stdio.h>
#include <stdlib.h>
#include <uv.h>

#include "client/throng.h"

static struct throng_address destination;
static uint32_t port_count, sent_count, delivered_count;

static void on_event(struct throng *client, const struct throng_event *event, void *user) {
    (void)user;
    if (event->type == THRONG_EVENT_PORTS_OPENED || event->type == THRONG_EVENT_WRITABLE) {
        char text[16];
        while (sent_count < port_count &&
               throng_send_from(client, sent_count, destination, text, (size_t)sprintf(text, "%u", sent_count), 0,
                                sent_count) == THRONG_OK)
            sent_count++;
    }
    delivered_count += event->type == THRONG_EVENT_DELIVERED;
    if (event->status != THRONG_OK && event->status != THRONG_ERR_CLOSED)
        fprintf(stderr, "%s\n", event->text);
    if (delivered_count == port_count || event->status != THRONG_OK)
        throng_close(client);
}

int main(int argc, char **argv) {
    struct throng_profile *profile;
    struct throng *client;
    if (argc != 4 || throng_profile_load(argv[1], NULL, &profile, NULL) != THRONG_OK ||
        throng_new(uv_default_loop(), profile, on_event, NULL, &client) != THRONG_OK)
        return 2;
    throng_profile_free(profile);
    port_count = (uint32_t)strtoul(argv[2], NULL, 10);
    throng_set(client, THRONG_OPTION_GATEWAY, 1);
    if (throng_address_parse(client, argv[3], &destination, NULL) == THRONG_OK &&
        throng_open_ports(client, 0, port_count) == THRONG_OK && throng_start(client) == THRONG_OK)
        uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    throng_free(client);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    return delivered_count == port_count ? 0 : 1;
}

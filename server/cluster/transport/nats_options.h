/* Converts the backplane settings to nats.c options. */
#ifndef THRONG_SERVER_CLUSTER_TRANSPORT_NATS_OPTIONS_H
#define THRONG_SERVER_CLUSTER_TRANSPORT_NATS_OPTIONS_H

#include <nats/nats.h>

#include "server/config/settings.h"

struct nats_servers {
    size_t count;
    struct nats_server {
        const char *address; /* [USER:PASSWORD@]HOST:PORT; may contain a password, so never log it */
        struct hostport host_port;
    } list[TEXTFILE_MAX_LINE / 4];
    bool use_tls; /* applies to all servers; set if any URL is tls:// or a TLS file is configured */
    char text[TEXTFILE_MAX_LINE + 1];
};

/* Parses the comma-separated backplane.url of `settings` into `servers`. */
void nats_servers_parse(struct nats_servers *servers, const struct settings *settings);

/* Sets the authentication and TLS `options`, and reads their files. Paths in `settings` may be relative to `directory`.
 * Returns false and sets `error` on failure. */
bool nats_options_set_security(natsOptions *options, const struct nats_servers *servers, const char *directory,
                               const struct settings *settings, struct error *error);

#endif

/* The connection parameters that libpq derives from store.url, its service file and the PG* environment variables, and
 * the TLS defaults that the relay adds to them. */
#ifndef THRONG_SERVER_STORE_ENGINE_POSTGRES_CONNINFO_H
#define THRONG_SERVER_STORE_ENGINE_POSTGRES_CONNINFO_H

#include <libpq-fe.h>

struct conninfo {
    const char *sslmode;     /* overrides libpq's default; nullptr leaves the parameter unchanged */
    const char *sslrootcert; /* the path of the system's CA bundle; nullptr leaves the parameter unchanged */
    bool has_multiple_hosts;
};

/* Fills in *conninfo for `url` without opening a connection. Its strings are static or belong to the environment. If
 * libpq cannot resolve the parameters, sslmode is verify-full, and the connection attempt reports the error. */
void conninfo_resolve(const char *url, struct conninfo *conninfo);

/* Returns the value of `keyword`, borrowed from `options`; "" if it is unset or `options` is nullptr. */
const char *conninfo_get_value(const PQconninfoOption *options, const char *keyword);

#endif

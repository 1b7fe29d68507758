#include "server/store/engine/postgres/conninfo.h"

#include <netdb.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/bytes.h"
#include "server/base/directory.h"
#include "server/base/password.h"

static const char verify_full[] = "verify-full";

const char *conninfo_get_value(const PQconninfoOption *options, const char *keyword) {
    for (; options != nullptr && options->keyword != nullptr; options++)
        if (strcmp(options->keyword, keyword) == 0 && options->val != nullptr)
            return options->val;
    return "";
}

/* libpq applies the service file and the environment only when it creates a connection object. The invalid
 * target_session_attrs makes that object fail validation, before any name lookup or socket. */
static PQconninfoOption *read_effective_options(const char *url) {
    PGconn *connection = PQconnectStartParams((const char *const[]){"dbname", "target_session_attrs", nullptr},
                                              (const char *const[]){url, "invalid", nullptr}, true);
    PQconninfoOption *options = PQconninfo(connection);
    PQfinish(connection);
    return options;
}

/* Copies the first element of the comma-separated *list to `element`, and advances *list past it. */
static void read_list_element(const char **list, char element[static NI_MAXHOST]) {
    size_t length = strcspn(*list, ",");
    snprintf(element, NI_MAXHOST, "%.*s", (int)length, *list);
    *list += length + ((*list)[length] == ',');
}

/* An element of `addresses` (hostaddr) overrides the element of `hosts` at the same index. An empty host, or one that
 * starts with / or @, is a Unix socket. */
static bool has_remote_host(const char *hosts, const char *addresses) {
    while (*hosts != '\0' || *addresses != '\0') {
        char host[NI_MAXHOST], address[NI_MAXHOST];
        read_list_element(&hosts, host);
        read_list_element(&addresses, address);
        bool is_unix_socket = address[0] == '\0' && (host[0] == '\0' || host[0] == '/' || host[0] == '@');
        if (!is_unix_socket && !is_loopback_host(address[0] != '\0' ? address : host))
            return true;
    }
    return false;
}

/* "prefer" in a service file cannot be distinguished from libpq's default, so it does not count as explicit. */
static bool is_sslmode_explicit(const char *url, const char *effective_sslmode) {
    PQconninfoOption *parsed = PQconninfoParse(url, nullptr);
    bool is_in_url = conninfo_get_value(parsed, "sslmode")[0] != '\0';
    PQconninfoFree(parsed);
    const char *environment_sslmode = getenv("PGSSLMODE");
    return is_in_url || strcmp(effective_sslmode, "prefer") != 0 ||
           (environment_sslmode != nullptr && strcmp(environment_sslmode, "prefer") == 0);
}

static bool has_root_certificate(const char *home_directory) {
    return home_directory != nullptr &&
           access(directory_join_path(home_directory, ".postgresql/root.crt").text, F_OK) == 0;
}

/* libpq 15 takes the home directory from $HOME, and libpq 14 from the user database. */
static bool has_user_root_certificate() {
    char buffer[4096];
    struct passwd entry, *user = nullptr;
    getpwuid_r(geteuid(), &entry, buffer, sizeof buffer, &user);
    return has_root_certificate(getenv("HOME")) || (user != nullptr && has_root_certificate(user->pw_dir));
}

/* sslrootcert=system needs libpq 16. Returns nullptr if no bundle is readable. */
static const char *find_system_ca_bundle() {
    const char *const paths[] = {getenv("SSL_CERT_FILE"), "/etc/ssl/certs/ca-certificates.crt",
                                 "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (paths[i] != nullptr && access(paths[i], R_OK) == 0)
            return paths[i];
    return nullptr;
}

void conninfo_resolve(const char *url, struct conninfo *conninfo) {
    PQconninfoOption *options = read_effective_options(url);
    const char *hosts = conninfo_get_value(options, "host"), *addresses = conninfo_get_value(options, "hostaddr");
    const char *sslmode = conninfo_get_value(options, "sslmode");
    *conninfo =
        (struct conninfo){.has_multiple_hosts = strchr(hosts, ',') != nullptr || strchr(addresses, ',') != nullptr};
    if (sslmode[0] == '\0' || (has_remote_host(hosts, addresses) && !is_sslmode_explicit(url, sslmode)))
        sslmode = conninfo->sslmode = verify_full;
    /* Not for verify-ca: without a host name check, it would accept any certificate from a public CA. */
    if (strcmp(sslmode, verify_full) == 0 && conninfo_get_value(options, "sslrootcert")[0] == '\0' &&
        !has_user_root_certificate())
        conninfo->sslrootcert = find_system_ca_bundle();
    PQconninfoFree(options);
}

#include "loadtest/tunnel/paths.h"

#include <errno.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/textfile.h"
#include "loadtest/compare/echo.h"

enum { RELAY_MEMORY_BYTES = 256 * 1024 * 1024, LOG_MAX_BYTES = 65536 };

const char *const path_names[PATH_KIND_COUNT] = {"direct", "throng", "stunnel", "spiped"};

bool paths_find_program(const char *name, char path[PATH_MAX]) {
    char directories[PATH_MAX], *rest;
    const char *search_path = getenv("PATH");
    snprintf(directories, sizeof directories, "%s:/usr/sbin", search_path != NULL ? search_path : "/usr/bin");
    for (char *directory = strtok_r(directories, ":", &rest); directory != NULL; directory = strtok_r(NULL, ":", &rest))
        if (snprintf(path, PATH_MAX, "%s/%s", directory, name) < PATH_MAX && access(path, X_OK) == 0)
            return true;
    return false;
}

bool paths_write_file(const struct paths *paths, const char *name, struct error *error, const char *format, ...) {
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0)
        return error_set(error, "out of memory");
    bool saved = textfile_write(temp_dir_format_path(&paths->temp_dir, name, path), text, (size_t)length, 0600,
                                TEXTFILE_REPLACE_NO_SYNC, error);
    free(text);
    return saved;
}

static bool pick_free_address(char text[NETADDR_TEXT_MAX], struct error *error) {
    union netaddr address;
    int probe_fd = echo_bind_loopback(SOCK_STREAM, &address);
    if (probe_fd < 0)
        return error_set(error, "cannot find a free port on loopback: %s", strerror(errno));
    close(probe_fd);
    netaddr_format(&address, text);
    return true;
}

static bool is_listening(void *text) {
    union netaddr address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool connected = netaddr_resolve(text, &address, &(struct error){0}) && fd >= 0 &&
                     connect(fd, &address.any, netaddr_get_size(&address)) == 0;
    if (fd >= 0)
        close(fd);
    return connected;
}

static bool is_exposing(void *process) {
    struct textfile log;
    if (!textfile_read(((struct process *)process)->log_path, LOG_MAX_BYTES, &log, &(struct error){0}))
        return false;
    bool found = strstr(log.text, "exposing ") != NULL;
    textfile_free(&log);
    return found;
}

/* Spawns one process of path `kind`. Waits until it listens at `address` or, if that is NULL, logs that it is exposing
 * a port. */
static bool start_process(struct paths *paths, enum path_kind kind, size_t process_index, const char *const argv[],
                          char *address, struct error *error) {
    char name[32], log_path[PATH_MAX];
    struct process *process = &paths->by_kind[kind].processes[process_index];
    snprintf(name, sizeof name, "%s-%zu.log", path_names[kind], process_index);
    return process_start(process, argv, temp_dir_format_path(&paths->temp_dir, name, log_path),
                         kind != PATH_DIRECT ? &paths->cpus : NULL, error) &&
           (address != NULL ? process_wait_until_ready(process, is_listening, address, error)
                            : process_wait_until_ready(process, is_exposing, process, error));
}

static bool start_nginx(struct paths *paths, char *listen_address, struct error *error) {
    char program[PATH_MAX];
    if (!paths_find_program("nginx", program))
        return error_set(error, "nginx is not installed; run: apt-get install nginx-light");
    const char *const argv[] = {program, "-p", paths->temp_dir.path, "-c", "nginx.conf", "-e", "stderr", NULL};
    return paths_write_file(paths, "nginx.conf", error,
                            "daemon off; master_process off; pid nginx.pid; events { worker_connections 1024; }\n"
                            "http { access_log off; sendfile on; keepalive_requests 1000000000;\n"
                            "  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;\n"
                            "  uwsgi_temp_path tmp; scgi_temp_path tmp;\n"
                            "  server { listen %s; location ~ ^/[0-9]+$ { root .; } location / { return 404; } } }\n",
                            listen_address) &&
           start_process(paths, PATH_DIRECT, 0, argv, listen_address, error);
}

static bool enroll_client(struct paths *paths, const char *name, char profile[PATH_MAX], struct error *error) {
    char log_path[PATH_MAX];
    struct process process;
    const char *const argv[] = {paths->relay.program,
                                "enroll",
                                name,
                                "--dir",
                                paths->relay.dir,
                                "-o",
                                temp_dir_format_path(&paths->temp_dir, name, profile),
                                NULL};
    return process_start(&process, argv, temp_dir_format_path(&paths->temp_dir, "enroll.log", log_path), NULL, error) &&
           process_wait(&process, error);
}

static bool start_throng(struct paths *paths, const char *web_address, char *listen_address, struct error *error) {
    char program[PATH_MAX], server[PATH_MAX], client[PATH_MAX], relay[NETADDR_TEXT_MAX];
    struct target_settings settings = {suite_get_default(), .workers = 1, .memory = RELAY_MEMORY_BYTES,
                                       .cpus = paths->cpus};
    paths->has_relay = true;
    if (!process_find_sibling("throng", program, error) || !target_open(&paths->relay, NULL, NULL, error) ||
        !enroll_client(paths, "web", server, error) || !enroll_client(paths, "visitor", client, error) ||
        !target_start(&paths->relay, &settings, error))
        return false;
    netaddr_format(&paths->relay.address, relay);
    const char *const expose[] = {program, "-p",        server,    "--relay", relay, "expose",
                                  "80",    web_address, "--allow", "visitor", NULL};
    const char *const forward[] = {program, "-p", client, "--relay", relay, "forward", listen_address, "web:80", NULL};
    return start_process(paths, PATH_THRONG, 0, expose, NULL, error) &&
           start_process(paths, PATH_THRONG, 1, forward, listen_address, error);
}

/* Starts the server (`process_index` 0) or client (1) of stunnel or spiped, forwarding from address `from` to `to`. */
static bool start_baseline_tunnel_process(struct paths *paths, enum path_kind kind, size_t process_index, char *from,
                                          const char *to, struct error *error) {
    char program[PATH_MAX], key[PATH_MAX], settings[PATH_MAX], source[NETADDR_TEXT_MAX + 2],
        destination[NETADDR_TEXT_MAX + 2];
    const char *name = process_index == 0 ? "server.conf" : "client.conf";
    paths_find_program(path_names[kind], program);
    temp_dir_format_path(&paths->temp_dir, "peer.key", key);
    if (kind == PATH_STUNNEL)
        return paths_write_file(
                   paths, name, error,
                   "foreground = quiet\nsyslog = no\npid =\nsocket = l:TCP_NODELAY=1\nsocket = r:TCP_NODELAY=1\n"
                   "[web]\nclient = %s\naccept = %s\nconnect = %s\nPSKsecrets = %s\n"
                   "sslVersionMin = TLSv1.3\nciphersuites = TLS_AES_128_GCM_SHA256\n",
                   process_index == 0 ? "no" : "yes", from, to, key) &&
               start_process(
                   paths, kind, process_index,
                   (const char *const[]){program, temp_dir_format_path(&paths->temp_dir, name, settings), NULL}, from,
                   error);
    snprintf(source, sizeof source, "[127.0.0.1]%s", strrchr(from, ':'));
    snprintf(destination, sizeof destination, "[127.0.0.1]%s", strrchr(to, ':'));
    const char *const argv[] = {
        program, process_index == 0 ? "-d" : "-e", "-F", "-n", "1000", "-s", source, "-t", destination, "-k", key,
        NULL};
    return start_process(paths, kind, process_index, argv, from, error);
}

bool paths_start(struct paths *paths, enum path_kind kind, struct error *error) {
    char *listen_address = paths->by_kind[kind].listen_address, server_address[NETADDR_TEXT_MAX], hex[KEY_HEX_BYTES];
    const char *web_address = paths->by_kind[PATH_DIRECT].listen_address;
    if (kind == PATH_DIRECT)
        return pick_free_address(listen_address, error) && start_nginx(paths, listen_address, error);
    if (kind == PATH_THRONG)
        return pick_free_address(listen_address, error) && start_throng(paths, web_address, listen_address, error);
    uint8_t key[KEY_BYTES];
    randombytes_buf(key, sizeof key);
    return paths_write_file(paths, "peer.key", error, "visitor:%s\n", key_to_hex(key, hex)) &&
           pick_free_address(server_address, error) &&
           start_baseline_tunnel_process(paths, kind, 0, server_address, web_address, error) &&
           pick_free_address(listen_address, error) &&
           start_baseline_tunnel_process(paths, kind, 1, listen_address, server_address, error);
}

double paths_get_cpu_seconds(const struct paths *paths, enum path_kind kind) {
    const struct path *path = &paths->by_kind[kind];
    return process_get_cpu_seconds(path->processes[0].pid) +
           (kind != PATH_DIRECT ? process_get_cpu_seconds(path->processes[1].pid) : 0) +
           (kind == PATH_THRONG ? process_get_cpu_seconds(paths->relay.process.pid) : 0);
}

void paths_close(struct paths *paths) {
    struct error ignored;
    process_clear_interrupt();
    for (size_t kind = PATH_KIND_COUNT; kind-- > 0;)
        for (size_t process_index = 2; process_index-- > 0;)
            if (paths->by_kind[kind].processes[process_index].pid != 0)
                process_stop(&paths->by_kind[kind].processes[process_index], &ignored);
    if (paths->has_relay) {
        target_stop(&paths->relay, &ignored);
        target_close(&paths->relay);
    }
    temp_dir_remove(&paths->temp_dir);
}

/* A web server on loopback, and the network paths to it: direct, and through each kind of tunnel. */
#ifndef THRONG_LOADTEST_TUNNEL_PATHS_H
#define THRONG_LOADTEST_TUNNEL_PATHS_H

#include "loadtest/load/target.h"

enum path_kind { PATH_DIRECT, PATH_THRONG, PATH_STUNNEL, PATH_SPIPED, PATH_KIND_COUNT };

extern const char *const path_names[PATH_KIND_COUNT];

struct path {
    char listen_address[NETADDR_TEXT_MAX]; /* "" until the path is started */
    struct process processes[2];
};

struct paths {
    struct temp_dir temp_dir;
    cpu_set_t cpus; /* affinity of all tunnel processes; the web server inherits this process's */
    struct target relay;
    bool has_relay;
    struct path by_kind[PATH_KIND_COUNT];
};

/* Searches PATH and /usr/sbin for the executable `name`, and writes its location to `path`. */
bool paths_find_program(const char *name, char path[PATH_MAX]);

/* Writes printf-formatted text to the file `name` in the temporary directory. */
__attribute__((format(printf, 4, 5))) bool paths_write_file(const struct paths *paths, const char *name,
                                                            struct error *error, const char *format, ...);

/* Starts the processes of path `kind`. Start PATH_DIRECT first: it runs nginx, which serves the temporary directory's
 * files that have numeric names. */
bool paths_start(struct paths *paths, enum path_kind kind, struct error *error);

/* Returns the total CPU time of the tunnel's processes, or of nginx for PATH_DIRECT. */
double paths_get_cpu_seconds(const struct paths *paths, enum path_kind kind);

/* Stops all processes and deletes the temporary directory. */
void paths_close(struct paths *paths);

#endif

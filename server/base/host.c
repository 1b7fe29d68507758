#include "server/base/host.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/textfile.h"
#include "server/base/directory.h"

/* libuv 1.44 supports only cgroup v1, only its root, and no CPU quota, so this file reads the cgroup files directly. */
#define CGROUP_ROOT "/sys/fs/cgroup"
#define UNLIMITED UINT64_MAX

/* Parses the first or second field of the file `name`. Returns UNLIMITED for "max", "-1" or a missing file. */
static uint64_t read_limit(const char *directory, const char *name, bool use_second_field) {
    struct textfile file;
    struct error ignored_error;
    if (!textfile_read(directory_join_path(directory, name).text, 64, &file, &ignored_error))
        return UNLIMITED;
    uint64_t number = strtoull(use_second_field ? strchrnul(file.text, ' ') : file.text, NULL, 10);
    textfile_free(&file);
    return number != 0 ? number : UNLIMITED;
}

static uint64_t read_cpu_limit(const char *directory, bool is_cgroup_v1) {
    uint64_t quota = read_limit(directory, is_cgroup_v1 ? "cpu.cfs_quota_us" : "cpu.max", false);
    uint64_t period = read_limit(directory, is_cgroup_v1 ? "cpu.cfs_period_us" : "cpu.max", !is_cgroup_v1);
    return quota == UNLIMITED || period == UNLIMITED ? UNLIMITED : (quota + period - 1) / period;
}

static uint64_t read_memory_limit(const char *directory, bool is_cgroup_v1) {
    return read_limit(directory, is_cgroup_v1 ? "memory.limit_in_bytes" : "memory.max", false);
}

static bool has_controller(char *controllers, const char *expected) {
    for (const char *word; (word = strsep(&controllers, ",")) != NULL;)
        if (strcmp(word, expected) == 0)
            return true;
    return false;
}

/* Returns the lowest limit of `controller` over this process's cgroup and its ancestors. In a container, the process's
 * cgroup is often mounted as the root. */
static uint64_t get_cgroup_limit(const char *controller,
                                 uint64_t (*read_controller_limit)(const char *directory, bool is_cgroup_v1)) {
    struct textfile file;
    struct error ignored_error;
    if (!textfile_read("/proc/self/cgroup", 65536, &file, &ignored_error))
        return UNLIMITED;
    uint64_t min_limit = UNLIMITED;
    for (char *rest = file.text, *line; (line = strsep(&rest, "\n")) != NULL;) {
        strsep(&line, ":"); /* Each line is NUMBER:CONTROLLERS:PATH. */
        char *controllers = strsep(&line, ":"), directory[PATH_MAX];
        bool is_cgroup_v1 = line != NULL && controllers[0] != '\0';
        if (line == NULL || (is_cgroup_v1 && !has_controller(controllers, controller)))
            continue;
        for (char *end = line + strlen(line); end != NULL; end = strrchr(line, '/')) {
            *end = '\0';
            snprintf(directory, sizeof directory, CGROUP_ROOT "/%s%s", is_cgroup_v1 ? controller : "", line);
            uint64_t limit = read_controller_limit(directory, is_cgroup_v1);
            min_limit = MIN(min_limit, limit);
        }
    }
    textfile_free(&file);
    return min_limit;
}

uint64_t host_get_cpu_count(void) {
    cpu_set_t set;
    uint64_t cores = sched_getaffinity(0, sizeof set, &set) == 0 ? (uint64_t)CPU_COUNT(&set) : CPU_SETSIZE;
    uint64_t quota = get_cgroup_limit("cpu", read_cpu_limit);
    return MIN(cores, quota);
}

uint64_t host_get_memory_bytes(void) {
    uint64_t physical_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t limit = get_cgroup_limit("memory", read_memory_limit);
    return MIN(physical_bytes, limit);
}

bool host_set_bind_error(const union netaddr *address, const char *setting, int error_number, struct error *error) {
    char text[NETADDR_TEXT_MAX];
    const char *fix = error_number == EADDRINUSE ? "free the port"
                      : error_number == EACCES
                          ? "grant throngd the capability CAP_NET_BIND_SERVICE, which a port below 1024 needs"
                      : error_number == EADDRNOTAVAIL ? "assign that address to this machine"
                      : error_number == EAFNOSUPPORT  ? "enable IPv6"
                                                      : "check the system's limits";
    return error_set(error, "cannot listen on %s: %s; %s, or change %s in " DIRECTORY_SETTINGS,
                     netaddr_format(address, text), strerror(error_number), fix, setting);
}

int host_try_bind(const union netaddr *address, int type, bool v6_only) {
    int fd = socket(address->any.sa_family, type | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    if (address->any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){v6_only}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)); /* Concurrent probes must not conflict. */
    int error_number = bind(fd, &address->any, netaddr_get_size(address)) == 0 ? 0 : errno;
    close(fd);
    return error_number;
}

/* Resource limits of this machine or container, and probes of its listening addresses. */
#ifndef THRONG_SERVER_BASE_HOST_H
#define THRONG_SERVER_BASE_HOST_H

#include "common/netaddr.h"

/* Returns the number of cores in the affinity mask, or the cgroup's CPU quota, rounded up, if that is lower. */
uint64_t host_get_cpu_count(void);

/* Returns the machine's physical memory in bytes, or the cgroup's limit if that is lower. */
uint64_t host_get_memory_bytes(void);

/* Sets `error` to why `address`, the value of `setting`, could not be bound, with the fix for the errno `error_number`.
 * Returns false. */
bool host_set_bind_error(const union netaddr *address, const char *setting, int error_number, struct error *error);

/* Binds a socket of `type` to `address` and closes it. Returns 0 or an errno. */
int host_try_bind(const union netaddr *address, int type, bool v6_only);

#endif

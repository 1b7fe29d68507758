/* An asynchronous DNS lookup on a dedicated thread, which can be abandoned at any time. getaddrinfo cannot be
 * cancelled, so a hung call in libuv's thread pool would block loop shutdown, process exit and other work. */
#ifndef THRONG_CLIENT_LIB_CONNECTION_LOOKUP_H
#define THRONG_CLIENT_LIB_CONNECTION_LOOKUP_H

#include <stdbool.h>
#include <uv.h>

#include "common/netaddr.h"

struct lookup;

/* Starts resolving `target`. `on_done` runs from the loop, with `owner` as its handle's data. Returns NULL if
 * allocation fails. If no thread can be started, the lookup completes immediately with EAI_MEMORY, without
 * `on_done`. */
struct lookup *lookup_start(uv_loop_t *loop, const struct hostport *target, uv_async_cb on_done, void *owner);

/* Returns false while the lookup is running. Otherwise sets `*status` to getaddrinfo's result and, if that is 0,
 * transfers `*addresses` to the caller, who frees them. Only the first successful call gets the addresses. */
bool lookup_poll_result(struct lookup *lookup, int *status, struct addrinfo **addresses);

/* Closes `lookup`, whether or not it has finished. `on_closed` runs from the loop, and must pass its handle to
 * lookup_release. */
void lookup_close(struct lookup *lookup, uv_close_cb on_closed);

/* Releases the loop's reference to the lookup that contains `handle`. */
void lookup_release(uv_handle_t *handle);

/* Converts a numeric `target` synchronously. Returns addresses for the caller to free, or NULL if `target` is not an IP
 * address. */
struct addrinfo *lookup_parse_numeric(const struct hostport *target);

#endif

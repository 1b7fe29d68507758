/* A getaddrinfo with three kinds of slow host name:
 *
 *     hangs.invalid   prints "looking up" on standard error, and never returns
 *     slow.invalid    fails with EAI_AGAIN after a second
 *     N.invalid       resolves to 127.0.0.1 after N milliseconds */
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void sleep_ms(long duration_ms) {
    struct timespec remaining = {duration_ms / 1000, duration_ms % 1000 * 1'000'000};
    while (nanosleep(&remaining, &remaining) != 0)
        continue;
}

int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **result) {
    auto real_getaddrinfo = (typeof(getaddrinfo) *)dlsym(RTLD_NEXT, __func__);
    if (host == nullptr || (hints != nullptr && (hints->ai_flags & AI_NUMERICHOST)))
        return real_getaddrinfo(host, service, hints, result);
    if (strcmp(host, "hangs.invalid") == 0) {
        dprintf(STDERR_FILENO, "looking up\n");
        for (;;)
            pause();
    }
    if (strcmp(host, "slow.invalid") == 0) {
        sleep_ms(1000);
        return EAI_AGAIN;
    }
    char *suffix;
    long delay_ms = strtol(host, &suffix, 10);
    if (strcmp(suffix, ".invalid") == 0) {
        sleep_ms(delay_ms);
        host = "127.0.0.1";
    }
    return real_getaddrinfo(host, service, hints, result);
}

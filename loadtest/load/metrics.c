#include "loadtest/load/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { METRICS_MAX_BYTES = 256 * 1024, METRICS_TIMEOUT_S = 5 };

char *metrics_fetch(const union netaddr *admin) {
    static const char request[] = "GET /metrics HTTP/1.0\r\n\r\n";
    const struct timeval timeout = {.tv_sec = METRICS_TIMEOUT_S};
    int fd = socket(admin->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return NULL;
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    char *text = malloc(METRICS_MAX_BYTES + 1);
    size_t length = 0;
    ssize_t received = -1;
    if (text != NULL && connect(fd, &admin->any, netaddr_get_size(admin)) == 0 &&
        send(fd, request, sizeof request - 1, MSG_NOSIGNAL) == sizeof request - 1)
        while ((received = recv(fd, text + length, METRICS_MAX_BYTES - length, 0)) > 0)
            length += (size_t)received;
    close(fd);
    if (received != 0) {
        free(text);
        return NULL;
    }
    text[length] = '\0';
    return text;
}

/* Finds the next sample line of metric `name`. Returns a pointer just past the name, or NULL. */
static const char *find_next_sample(const char *text, const char *name) {
    size_t length = strlen(name);
    while (text != NULL && (text = strchr(text, '\n')) != NULL) {
        text++;
        if (strncmp(text, name, length) == 0 && (text[length] == ' ' || text[length] == '{'))
            return text + length;
    }
    return NULL;
}

double metrics_get_value(const char *text, const char *name) {
    double sum = NAN;
    while ((text = find_next_sample(text, name)) != NULL) {
        const char *space = memrchr(text, ' ', strcspn(text, "\n"));
        if (space != NULL)
            sum = (isnan(sum) ? 0 : sum) + strtod(space, NULL);
    }
    return sum;
}

void metrics_get_label(const char *text, const char *name, const char *label, char *value, size_t size) {
    char prefix[64];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "%s=\"", label);
    const char *sample = find_next_sample(text, name);
    const char *found = sample != NULL ? memmem(sample, strcspn(sample, "\n"), prefix, length) : NULL;
    const char *start = found != NULL ? found + length : "";
    snprintf(value, size, "%.*s", (int)strspn(start, "abcdefghijklmnopqrstuvwxyz0123456789.-_"), start);
}

/* A thread that sends 1,500 to 1,599 bytes blocks while the file $HOLD exists. */
#include <sys/socket.h>

#include "tests/preload/hold.h"

ssize_t send(int fd, const void *bytes, size_t size, int flags) {
    if (size >= 1500 && size < 1600)
        wait_while_held();
    return sendto(fd, bytes, size, flags, nullptr, 0);
}

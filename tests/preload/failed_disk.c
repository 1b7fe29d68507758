/* fdatasync fails with EIO while the file $HOLD exists. */
#include <errno.h>

#include "tests/preload/hold.h"

int fdatasync(int fd) {
    if (!is_hold_requested())
        return fsync(fd);
    errno = EIO;
    return -1;
}

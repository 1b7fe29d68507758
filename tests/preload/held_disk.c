/* fdatasync blocks while the file $HOLD exists. */
#include "tests/preload/hold.h"

int fdatasync(int fd) {
    wait_while_held();
    return fsync(fd);
}

/* mdb_env_close creates the file $HELD and blocks until a signal, which stops a backup once its copy is written and
 * while it still has the store open. */
#include "tests/preload/hold.h"

void mdb_env_close(void *env);

void mdb_env_close(void *) {
    report_held();
    pause();
}

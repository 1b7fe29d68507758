#include "server/store/engine/lmdb/fault_guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include "common/bytes.h"

static const int fault_signals[] = {SIGBUS, SIGSEGV, SIGFPE};
static struct sigaction previous_actions[COUNT_OF(fault_signals)];
static _Thread_local sigjmp_buf *volatile jump_target;

void fault_guard_escape(void) {
    if (jump_target != NULL)
        siglongjmp(*jump_target, 1);
}

static void on_fault(int signal_number, siginfo_t *info, void *context) {
    (void)context;
    bool was_sent = info->si_code <= 0;
    if (!was_sent)
        fault_guard_escape();
    for (size_t i = 0; i < COUNT_OF(fault_signals); i++)
        if (fault_signals[i] == signal_number)
            sigaction(signal_number, &previous_actions[i], NULL);
    if (was_sent) /* A hardware fault recurs when the handler returns. */
        raise(signal_number);
}

static void install_handlers(void) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    for (size_t i = 0; i < COUNT_OF(fault_signals); i++)
        sigaction(fault_signals[i], &action, &previous_actions[i]);
}

bool fault_guard_run(void (*callback)(void *context), void *context) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    sigjmp_buf jump_buffer, *outer_target = jump_target;
    if (sigsetjmp(jump_buffer, 0) != 0) {
        jump_target = outer_target;
        return false;
    }
    jump_target = &jump_buffer;
    callback(context);
    jump_target = outer_target;
    return true;
}

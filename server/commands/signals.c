#include "server/commands/signals.h"

#include <signal.h>
#include <unistd.h>

#include "common/bytes.h"

static volatile sig_atomic_t is_deferring, pending_signal;

static void terminate_by_signal(int signal_number) {
    signal(signal_number, SIG_DFL);
    raise(signal_number);
    _exit(128 + signal_number); /* The kernel drops such a signal for a container's first process. */
}

static void on_signal(int signal_number) {
    if (!is_deferring || (pending_signal != 0 && signal_number != SIGPIPE))
        terminate_by_signal(signal_number);
    if (pending_signal == 0)
        pending_signal = signal_number;
}

void signals_init(void) {
    static const int signal_numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < COUNT_OF(signal_numbers); i++) {
        struct sigaction inherited;
        /* A signal that nohup or a shell's & set to be ignored stays ignored. */
        if (signal_numbers[i] == SIGPIPE ||
            (sigaction(signal_numbers[i], NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN))
            sigaction(signal_numbers[i],
                      &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_NODEFER}, NULL);
    }
    signal(SIGXFSZ, SIG_IGN);
}

void signals_defer(void) {
    is_deferring = true;
}

bool signals_are_pending(void) {
    return pending_signal != 0;
}

void signals_resume(void) {
    is_deferring = false;
    if (pending_signal != 0)
        terminate_by_signal(pending_signal);
}

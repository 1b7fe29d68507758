#include "client/cli/signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>
#include <uv.h>

/* Uses sigaction rather than libuv's signal handles, because the loop may be blocked in a write to a full pipe. */
static struct {
    uv_async_t wakeup;
    void (*on_stop)(int signal_number);
    atomic_int received_signal, exit_code;
} state;

static void reraise_signal(int signal_number) {
    sigset_t signal_set;
    sigemptyset(&signal_set);
    sigaddset(&signal_set, signal_number);
    signal(signal_number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &signal_set, NULL);
    raise(signal_number);
    _exit(128 + signal_number); /* PID 1 of a container ignores signals from inside it. */
}

static void on_grace_period_expired(int signal_number) {
    (void)signal_number;
    if (state.received_signal != SIGTERM)
        reraise_signal(state.received_signal);
    _exit(state.exit_code);
}

static void on_signal(int signal_number) {
    int saved_errno = errno;
    if (atomic_exchange(&state.received_signal, signal_number) != 0)
        reraise_signal(signal_number);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_grace_period_expired}, NULL);
    alarm(SIGNALS_GRACE_PERIOD_S);
    uv_async_send(&state.wakeup);
    errno = saved_errno;
}

static void on_wakeup(uv_async_t *async) {
    (void)async;
    state.on_stop(state.received_signal);
}

void signals_install_handlers(void (*on_stop)(int signal_number)) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, sighup_action;
    state.on_stop = on_stop;
    if (uv_async_init(uv_default_loop(), &state.wakeup, on_wakeup) != 0)
        return;
    uv_unref((uv_handle_t *)&state.wakeup);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (sigaction(SIGHUP, NULL, &sighup_action) == 0 && sighup_action.sa_handler != SIG_IGN) /* nohup ignores it */
        sigaction(SIGHUP, &action, NULL);
}

void signals_set_exit_code(int exit_code) {
    state.exit_code = exit_code;
}

void signals_finish(void) {
    if (state.received_signal != 0 && state.received_signal != SIGTERM)
        reraise_signal(state.received_signal);
    alarm(0);
}

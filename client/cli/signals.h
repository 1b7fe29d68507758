/* Graceful shutdown on SIGINT, SIGTERM and SIGHUP. After the first signal, the loop has SIGNALS_GRACE_PERIOD_S to
 * finish. After that, or on a second signal, the process exits immediately. */
#ifndef THRONG_CLIENT_CLI_SIGNALS_H
#define THRONG_CLIENT_CLI_SIGNALS_H

enum { SIGNALS_GRACE_PERIOD_S = 2 };

/* Installs the signal handlers. `on_stop` is called from uv_default_loop(), which the handlers do not keep alive. */
void signals_install_handlers(void (*on_stop)(int signal_number));

/* Sets the exit code to use if the grace period expires after SIGTERM. */
void signals_set_exit_code(int exit_code);

/* Call after the loop has ended. Re-raises SIGINT or SIGHUP if one was received, because a shell aborts its script or
 * loop only if the child was killed by the signal. Otherwise cancels the grace period. */
void signals_finish(void);

#endif

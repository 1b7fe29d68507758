/* Signal handling for commands. SIGINT, SIGTERM, SIGHUP and SIGPIPE terminate the process immediately, by that signal,
 * so that a calling shell loop stops too. A command can defer that while it modifies files. */
#ifndef THRONG_SERVER_COMMANDS_SIGNALS_H
#define THRONG_SERVER_COMMANDS_SIGNALS_H

#include <stdbool.h>

/* Installs the handlers, and ignores SIGXFSZ. */
void signals_init(void);

/* Defers termination: the first signal is only recorded. A second one, other than SIGPIPE, still terminates the
 * process. */
void signals_defer(void);

/* Returns whether a deferred signal is pending. Long operations poll it. */
bool signals_are_pending(void);

/* Ends the deferral, and terminates the process if a signal is pending. */
void signals_resume(void);

#endif

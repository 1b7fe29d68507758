#include "loadtest/report/filter.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "loadtest/report/text.h"

enum { STANDARD_STREAMS = 3 };

/* Returns the whole file `fd` as a string, empty on a read error. The caller frees it. */
static char *read_contents(int fd) {
    struct stat file;
    size_t size = fstat(fd, &file) == 0 ? (size_t)file.st_size : 0;
    char *text = exit_if_null(calloc(size + 1, 1));
    if (pread(fd, text, size, 0) != (ssize_t)size)
        text[0] = '\0';
    return text;
}

static bool spawn_and_wait(const char *package, char *const arguments[], const int streams[STANDARD_STREAMS],
                           struct error *error) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int i = 0; i < STANDARD_STREAMS; i++)
        posix_spawn_file_actions_adddup2(&actions, streams[i], i);
    pid_t child;
    int spawn_error = posix_spawnp(&child, arguments[0], &actions, NULL, arguments, environ), status;
    posix_spawn_file_actions_destroy(&actions);
    if (spawn_error != 0)
        return error_set(error, "cannot run %s: %s; install the package %s", arguments[0], strerror(spawn_error),
                         package);
    if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0)
        return true;
    char *stderr_text = read_contents(streams[STDERR_FILENO]);
    error_format(error, "%s failed: %s", arguments[0], stderr_text);
    free(stderr_text);
    return false;
}

char *filter_run(const char *package, char *const arguments[], const void *input, size_t length, struct error *error) {
    /* Use memfds instead of pipes, so that neither process can block on the other. */
    int streams[STANDARD_STREAMS];
    bool ready = true;
    for (int i = 0; i < STANDARD_STREAMS; i++)
        ready &= (streams[i] = memfd_create(package, MFD_CLOEXEC)) >= 0;
    char *output = NULL;
    if (!ready || pwrite(streams[STDIN_FILENO], input, length, 0) != (ssize_t)length)
        error_format(error, "cannot write the input for %s: %s", arguments[0], strerror(errno));
    else if (spawn_and_wait(package, arguments, streams, error))
        output = read_contents(streams[STDOUT_FILENO]);
    for (int i = 0; i < STANDARD_STREAMS; i++)
        if (streams[i] >= 0)
            close(streams[i]);
    return output;
}

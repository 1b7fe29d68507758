#include "loadtest/report/stopwatch.h"

#include "common/bytes.h"
#include "common/clock.h"

enum { CALIBRATION_DIVISOR = 4 }; /* calibration ends once a warm-up exceeds trial_ns divided by this */

static uint64_t time_iterations_ns(uint64_t iterations, void (*work)(void *), void *context) {
    uint64_t start = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    for (uint64_t i = 0; i < iterations; i++)
        work(context);
    return clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - start;
}

void stopwatch_run_trial(struct stopwatch *stopwatch, uint64_t trial_ns, void (*work)(void *), void *context) {
    for (uint64_t iterations = 1; stopwatch->iterations == 0; iterations *= 2) {
        uint64_t elapsed_ns = time_iterations_ns(iterations, work, context);
        if (elapsed_ns > trial_ns / CALIBRATION_DIVISOR)
            stopwatch->iterations = iterations * trial_ns / elapsed_ns + 1;
    }
    if (stopwatch->trial_count < STOPWATCH_MAX_TRIALS)
        stopwatch->iteration_ns[stopwatch->trial_count++] =
            (double)time_iterations_ns(stopwatch->iterations, work, context) / (double)stopwatch->iterations;
}

struct estimate stopwatch_estimate_ns(const struct stopwatch *stopwatch) {
    return stats_estimate_mean(stopwatch->iteration_ns, stopwatch->trial_count);
}

struct estimate stopwatch_estimate_ratio(const struct stopwatch *a, const struct stopwatch *b) {
    double ratios[STOPWATCH_MAX_TRIALS];
    size_t trial_count = MIN(a->trial_count, b->trial_count);
    for (size_t i = 0; i < trial_count; i++)
        ratios[i] = a->iteration_ns[i] / b->iteration_ns[i];
    return stats_estimate_mean(ratios, trial_count);
}

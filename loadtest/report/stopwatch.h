/* Microbenchmark timer that measures the calling thread's CPU time over repeated trials. To interleave a comparison,
 * run one trial on each stopwatch in round-robin order. */
#ifndef THRONG_LOADTEST_REPORT_STOPWATCH_H
#define THRONG_LOADTEST_REPORT_STOPWATCH_H

#include <stdint.h>

#include "loadtest/report/stats.h"

enum { STOPWATCH_MAX_TRIALS = 50 };

/* Zero-initialise before use. */
struct stopwatch {
    uint64_t iterations; /* calls of the timed function per trial */
    size_t trial_count;
    double iteration_ns[STOPWATCH_MAX_TRIALS]; /* time per call, for each trial */
};

/* Calls `work(context)` repeatedly for about `trial_ns`, at least once, and records the trial. The first call also
 * warms up and calibrates the iteration count. */
void stopwatch_run_trial(struct stopwatch *stopwatch, uint64_t trial_ns, void (*work)(void *), void *context);

/* Returns the mean time per iteration, in nanoseconds. */
struct estimate stopwatch_estimate_ns(const struct stopwatch *stopwatch);

/* Returns the ratio of `a`'s time to `b`'s. Trials are paired, so that drift common to both cancels. */
struct estimate stopwatch_estimate_ratio(const struct stopwatch *a, const struct stopwatch *b);

#endif

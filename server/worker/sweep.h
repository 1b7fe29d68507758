/* Enforces all timeouts and lifetimes by scanning the tables at a constant rate, instead of with per-client timers. */
#ifndef THRONG_SERVER_WORKER_SWEEP_H
#define THRONG_SERVER_WORKER_SWEEP_H

#include "server/routing/router.h"
#include "server/session/renewal.h"

enum { SWEEP_TICK_MS = 25 };

/* The state of a repeating, incremental scan of one table. */
struct table_scan {
    uint32_t cursor;        /* TABLE_NONE between passes */
    uint32_t initial_count; /* allocated slots when the pass began */
    uint64_t visited_count, start_ms;
};

struct sweep {
    struct sessions *sessions;
    struct router *router;
    struct table_scan link_scan, session_scan, transient_state_scan;
    struct renewal_scan renewal_scan;
    bool is_behind;
    bool only_awake;            /* the current link pass skips sleepers that are asleep */
    uint64_t next_full_pass_ms; /* when a pass must next include them */
    uint64_t last_run_ms, wall_s;
    uint32_t shutdown_cursor;    /* at shutdown: links below this index have been closed */
    unsigned config_passes_left; /* link passes that must still check links against a new config */
    struct stats pass_gauges;    /* gauges that the current link pass is accumulating */
};

/* Runs the next slice of each scan. Call at the end of each loop iteration, with no lock held and no record waiting to
 * be opened. Returns whether more work is due immediately. */
bool sweep_run_slice(struct sweep *sweep);

/* Schedules a check of every link against the config snapshot, which has changed. */
static inline void sweep_apply_config(struct sweep *sweep) {
    sweep->config_passes_left = 2; /* the rest of the current pass and one complete pass */
    renewal_scan_start(sweep->sessions, &sweep->renewal_scan);
}

/* Closes the next batch of links at shutdown. Returns whether more may remain. */
bool sweep_close_links(struct sweep *sweep);

#endif

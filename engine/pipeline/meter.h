/* What running work shares with whoever watches it: progress counters that the work updates, and a
 * flag by which it is canceled. */
#ifndef ENGINE_PIPELINE_METER_H
#define ENGINE_PIPELINE_METER_H

#include "base/system.h"

/* The counters are those of ckpt_progress. */
struct meter {
    cancel_flag cancel;
    _Atomic uint64_t done_bytes, total_bytes;
    _Atomic uint64_t written_bytes, read_bytes, reused_bytes, freed_bytes;
    _Atomic uint64_t stall_us;
};

#endif

/* The simulated world: processes, their threads, time and chance, all of which follow from a seed.
 *
 * Every thread is a fiber of the one real thread, and runs until it waits. Time passes only when
 * all are waiting, so a timeout costs nothing. */
#ifndef TESTS_SIMULATION_WORLD_H
#define TESTS_SIMULATION_WORLD_H

#include "base/memory.h"

#define MS INT64_C(1000)
#define SECOND (1000 * MS)
#define HOUR (3600 * SECOND)
#define NEVER INT64_MAX

struct process {
    char name[24];
    struct job *job;        /* that it is a rank of, or NULL */
    struct request *asking; /* the change that it has asked for last */
    bool has_catalog;       /* otherwise its catalog is always locked */
    bool read_only;         /* as it has opened its store */
    bool met_full_disk;     /* the ranks of a job share one such flag */

    /* Nothing that a dead process does reaches the store or another process. It runs on only to
     * free its memory. */
    bool dead;
    bool doomed; /* to die once its next put has arrived, and before that is durable */
    int64_t stopped_until, cut_off_until;
    int64_t mirror_lost_at, mirror_back_at; /* in between, it reaches only its disk */
    int64_t wall_offset, steady_offset;
    uint64_t denied_record; /* whose next read gives a cached "not found" */
};

struct fiber;

void world_begin(uint64_t seed, bool prints_trace);

/* Runs the threads until all have ended. It is a violation if they never do. */
void world_run(void);

/* Of everything traced since world_begin. */
uint64_t world_hash(void);
void world_trace(const char *what, const char *detail, uint64_t value);

/* Reports a broken invariant with its seed, and ends the program. */
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define require(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))

uint64_t random_below(uint64_t bound);
bool one_in(uint64_t odds); /* never, for 0 */

struct process *process_new(const char *role);
struct process *process_self(void);

struct fiber *fiber_start(struct process *owner, void *(*run)(void *), void *arg);
void fiber_join(struct fiber *thread);
void fiber_detach(struct fiber *thread);

int64_t world_now(void); /* in microseconds */
void world_sleep(int64_t duration);

/* Waits until world_wake names the same channel, or until `deadline`, which gives false. */
bool world_wait(const void *channel, int64_t deadline);
void world_wake(const void *channel);

#endif

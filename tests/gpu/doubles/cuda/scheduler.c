/* Decides when queued work runs. It runs when somebody asks for its result, and no more of it than
 * they need, except on the favoured streams, which always run first and as far as they can. Once
 * nobody has asked for a while, a thread runs the rest, as a card would. */
#include "tests/gpu/doubles/cuda/internal.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    NEGLECT_US = 20000,
    PATIENCE_S = 25
};

static uint64_t demands;

void work_free(struct work *item)
{
    if (item->release)
        item->release(item);
    free(item);
}

bool point_reached(struct point goal)
{
    return !goal.on || goal.on->done >= goal.count;
}

static void retire(struct CUstream_st *queue)
{
    struct work *item = queue->first;
    queue->first = item->next;
    queue->done++;
    work_free(item);
}

static bool step(struct CUstream_st *queue)
{
    enum step_result result = queue->first ? queue->first->step(queue->first) : STEP_BLOCKED;
    if (result == STEP_DONE)
        retire(queue);
    return result != STEP_BLOCKED;
}

static bool step_any(bool favoured)
{
    bool of_library = (set.favoured == FAVOUR_LIBRARY) == favoured;
    for (struct CUstream_st *st = all_streams; st; st = st->next)
        if (st->of_library == of_library && step(st))
            return true;
    return false;
}

void scheduler_approach(struct point goal)
{
    demands++;
    while (step_any(true) || (!point_reached(goal) && (step(goal.on) || step_any(false))))
        continue;
}

cudaError_t scheduler_finish(struct point goal)
{
    time_t deadline = time(NULL) + PATIENCE_S;
    for (scheduler_approach(goal); !point_reached(goal); scheduler_approach(goal)) {
        if (time(NULL) > deadline)
            double_violation("the call waits for work that never ends");
        double_nap();
    }
    return cudaSuccess;
}

cudaError_t scheduler_finish_device(int device)
{
    double_tallies()->device_syncs += double_in_library();
    for (struct CUstream_st *st = all_streams; st; st = st->next)
        if (st->device == device)
            scheduler_finish(stream_end(st));
    return cudaSuccess;
}

void scheduler_kill(void)
{
    set.is_dead = true;
    for (struct CUstream_st *st = all_streams; st; st = st->next)
        while (st->first)
            retire(st);
}

static void *run_neglected_work(void *arg)
{
    for (uint64_t seen = 0;;) {
        bool moved = false;
        double_lock("the background", NULL);
        while (seen == demands && (step_any(true) || step_any(false)))
            moved = true;
        seen = demands;
        double_unlock();
        usleep(moved ? NEGLECT_US / 20 : NEGLECT_US);
    }
    return arg;
}

void scheduler_start(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_neglected_work, NULL) != 0)
        abort();
    pthread_detach(thread);
}

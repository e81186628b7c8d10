#include "engine/sync/mirror_generation.h"

#include "engine/store/list.h"
#include "engine/store/lookup.h"

enum {
    PROMPT_MS = 10 * 1000
};

struct generation_claim {
    struct mirror_generation *claim;
    ckpt_list *local; /* the run's checkpoints there */
    bool has_ended, begins;
};

/* A sync from the same disk may have brought the job's generation along with its checkpoints. */
static bool is_tie(const struct generation_claim *job, const struct run_state *run)
{
    uint64_t generation = job->claim->attempted;
    VEC_EACH (one, &job->local->checkpoints)
        if (one->info.generation == generation && run_find(run, one->said.facts.id))
            return false;
    return run->generation == generation;
}

static bool is_prompt(const struct mirror_generation *claim)
{
    return claim->late != claim->attempted && clock_wall_ms() - claim->wanted_at_ms <= PROMPT_MS;
}

/* The begin has no lease, so any cleanup aborts it if this process does not get to. */
static int compose_claim(void *arg, struct state *now, struct record *change)
{
    struct generation_claim *job = arg;
    struct mirror_generation *claim = job->claim;
    struct run_state *run, absent = {0};
    TRY(state_find_run(&run, now, claim->run));
    run = run ? run : &absent;
    job->has_ended |= run_has_ended(run, claim->save);
    change->run = claim->run;
    change->save = claim->save;
    job->begins = false;
    if (state_find_open(now, claim->save)) {
        change->kind = RECORD_ABORT;
        change->status = CKPT_ECANCELED;
        change->message = "it only claimed a generation";
    } else if (!job->has_ended) {
        bool tie = is_tie(job, run), outbids = tie && is_prompt(claim);
        /* Before the append, so that the job never takes its own bid for a successor's. */
        claim->outbid = outbids ? claim->attempted : 0;
        claim->yielded = tie && !outbids ? claim->attempted : 0;
        change->generation = claim->attempted + outbids;
        job->begins = change->generation > run->generation;
        change->kind = job->begins ? RECORD_BEGIN : RECORD_NONE;
    }
    return CKPT_OK;
}

bool mirror_generation_want(struct mirror_generation *claim, uint64_t generation)
{
    if (generation == 0 || generation == claim->wanted)
        return false;
    claim->wanted_at_ms = clock_wall_ms();
    claim->wanted = generation;
    return true;
}

int mirror_generation_claim(struct mirror_generation *claim, const cancel_flag *cancel)
{
    uint64_t wanted = claim->wanted;
    if (wanted == claim->settled)
        return CKPT_OK;
    if (wanted != claim->attempted)
        TRY(random_fill(&claim->save, sizeof claim->save));
    claim->attempted = wanted;
    struct generation_claim job = {.claim = claim, .begins = true};
    int rc = list_run(&job.local, claim->local, claim->run, CKPT_LIST_REMOVED, cancel);
    while (rc == CKPT_OK && job.begins)
        rc = store_append(claim->remote, compose_claim, &job, cancel);
    ckpt_list_free(job.local);
    if (rc == CKPT_OK)
        claim->settled = wanted;
    return rc;
}

bool mirror_generation_is_yielded(const struct mirror_generation *claim, uint64_t generation)
{
    return generation != 0 && generation == claim->yielded;
}

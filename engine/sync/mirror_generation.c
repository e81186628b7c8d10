/* Appending a generation's claim to the mirror's log, and deciding a tie. */
#include "engine/sync/mirror_generation.h"

#include "engine/store/list.h"
#include "engine/store/lookup.h"

enum {
    PROMPT_MS = 10 * 1000
};

struct generation_claim {
    struct mirror_generation *generation;
    ckpt_list *local; /* the run's checkpoints there */
    bool has_ended, begins;
};

/* A sync from the same disk may have brought the job's generation along with its checkpoints. */
static bool is_tie(const struct generation_claim *claim, const struct run_state *run)
{
    uint64_t generation = claim->generation->attempted;
    VEC_EACH (item, &claim->local->checkpoints)
        if (item->info.generation == generation && run_find(run, item->description.summary.id))
            return false;
    return run->generation == generation;
}

static bool is_prompt(const struct mirror_generation *generation)
{
    return generation->late != generation->attempted &&
           clock_wall_ms() - generation->wanted_at_ms <= PROMPT_MS;
}

/* The begin has no lease, so any cleanup aborts it if this process does not get to. */
static int compose_claim(void *arg, struct state *state, struct record *record)
{
    struct generation_claim *claim = arg;
    struct mirror_generation *generation = claim->generation;
    struct run_state *run, absent = {0};
    TRY(state_find_run(&run, state, generation->run));
    run = run ? run : &absent;
    claim->has_ended |= run_has_ended(run, generation->save);
    record->run = generation->run;
    record->save = generation->save;
    claim->begins = false;
    if (state_find_open(state, generation->save)) {
        record->kind = RECORD_ABORT;
        record->status = CKPT_ECANCELED;
        record->message = "it only claimed a generation";
    } else if (!claim->has_ended) {
        bool tie = is_tie(claim, run), outbids = tie && is_prompt(generation);
        /* Before the append, so that the job never takes its own bid for a successor's. */
        generation->outbid = outbids ? generation->attempted : 0;
        generation->yielded = tie && !outbids ? generation->attempted : 0;
        record->generation = generation->attempted + outbids;
        claim->begins = record->generation > run->generation;
        record->kind = claim->begins ? RECORD_BEGIN : RECORD_NONE;
    }
    return CKPT_OK;
}

bool mirror_generation_want(struct mirror_generation *mirror_generation, uint64_t generation)
{
    if (generation == 0 || generation == mirror_generation->wanted)
        return false;
    mirror_generation->wanted_at_ms = clock_wall_ms();
    mirror_generation->wanted = generation;
    return true;
}

int mirror_generation_claim(struct mirror_generation *generation, const cancel_flag *cancel)
{
    uint64_t wanted = generation->wanted;
    if (wanted == generation->settled)
        return CKPT_OK;
    if (wanted != generation->attempted)
        TRY(random_fill(&generation->save, sizeof generation->save));
    generation->attempted = wanted;
    struct generation_claim claim = {.generation = generation, .begins = true};
    int rc = list_run(&claim.local, generation->local, generation->run, CKPT_LIST_REMOVED, cancel);
    while (rc == CKPT_OK && claim.begins)
        rc = store_append(generation->remote, compose_claim, &claim, cancel);
    ckpt_list_free(claim.local);
    if (rc == CKPT_OK)
        generation->settled = wanted;
    return rc;
}

bool mirror_generation_is_yielded(const struct mirror_generation *mirror_generation,
                                  uint64_t generation)
{
    return generation != 0 && generation == mirror_generation->yielded;
}

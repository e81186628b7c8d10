/* Appending a generation's claim to the mirror's log, and deciding between jobs that overlap. */
#include "engine/mirror/mirror_claim.h"

/* The values of `own`. */
static const char asked, granted;

void mirror_claim_init(struct mirror_claim *claim, ckpt_store *disk, ckpt_store *remote,
                       const char *run)
{
    *claim = (struct mirror_claim){.disk = disk, .remote = remote, .run = run};
    pthread_mutex_init(&claim->lock, NULL);
}

void mirror_claim_free(struct mirror_claim *claim)
{
    map_free(&claim->own);
    map_free(&claim->ancestors);
    pthread_mutex_destroy(&claim->lock);
}

int mirror_claim_add_ancestor(struct mirror_claim *claim, struct uid id)
{
    pthread_mutex_lock(&claim->lock);
    int rc = map_mark(&claim->ancestors, &id, sizeof id);
    pthread_mutex_unlock(&claim->lock);
    return rc;
}

static bool is_ancestor(struct mirror_claim *claim, struct uid id)
{
    pthread_mutex_lock(&claim->lock);
    bool found = map_get(&claim->ancestors, &id, sizeof id) != NULL;
    pthread_mutex_unlock(&claim->lock);
    return found;
}

bool mirror_claim_want(struct mirror_claim *claim, const struct save_request *request)
{
    const struct summary *summary = &request->description.summary;
    pthread_mutex_lock(&claim->lock);
    bool is_new = !uid_equal(claim->wanted.id, summary->claim);
    if (is_new)
        claim->wanted = (struct wanted_claim){.id = summary->claim,
                                              .read_to = request->mirrored.number,
                                              .retries = storage_retries(claim->remote->storage)};
    claim->wanted.may_read_on = is_new;
    claim->wanted.generation = summary->generation;
    claim->wanted.step = summary->step;
    pthread_mutex_unlock(&claim->lock);
    return is_new;
}

struct wanted_claim mirror_claim_wanted(struct mirror_claim *claim)
{
    pthread_mutex_lock(&claim->lock);
    struct wanted_claim wanted = claim->wanted;
    pthread_mutex_unlock(&claim->lock);
    return wanted;
}

struct uid mirror_claim_standing(struct mirror_claim *claim)
{
    struct wanted_claim wanted = mirror_claim_wanted(claim);
    return wanted.has_yielded ? (struct uid){0} : wanted.id;
}

void mirror_claim_cut_off(struct mirror_claim *claim)
{
    pthread_mutex_lock(&claim->lock);
    claim->wanted.may_read_on = false;
    pthread_mutex_unlock(&claim->lock);
}

struct claim_attempt {
    struct mirror_claim *claim;
    struct wanted_claim wanted;
    bool is_again;  /* it was granted before, so the mirror has been wiped */
    bool is_fenced; /* on its own disk, so that a claim would only fence its successor */
    bool is_done;
};

/* The last checkpoint that another job has itself sent since this one read the log, or NULL. */
static const struct checkpoint_state *find_rival(const struct claim_attempt *attempt,
                                                 const struct run_state *run)
{
    const struct wanted_claim *wanted = &attempt->wanted;
    for (size_t i = run->checkpoints.count; i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        const struct summary *summary = &checkpoint->summary;
        if (checkpoint_exists(checkpoint) && !summary->is_late &&
            (attempt->is_again || checkpoint->added_at > wanted->read_to) &&
            !map_get(&attempt->claim->own, &summary->claim, sizeof summary->claim) &&
            !is_ancestor(attempt->claim, summary->id))
            return checkpoint;
    }
    return NULL;
}

/* The job may have saved again while the log was being read. */
static void note_read(struct claim_attempt *attempt, const struct state *state)
{
    struct mirror_claim *claim = attempt->claim;
    pthread_mutex_lock(&claim->lock);
    struct wanted_claim *wanted = &claim->wanted;
    if (uid_equal(wanted->id, attempt->wanted.id)) {
        if (wanted->may_read_on && wanted->retries == storage_retries(claim->remote->storage))
            wanted->read_to = state->number;
        wanted->may_read_on = false;
        attempt->wanted = *wanted;
    }
    pthread_mutex_unlock(&claim->lock);
}

/* A sync from the same disk may have brought the job's generation along with its checkpoints. */
static uint64_t next_generation(const struct claim_attempt *attempt, const struct run_state *run)
{
    const struct checkpoint_state *last = run_last(run, false);
    bool is_own = last && uid_equal(last->summary.claim, attempt->wanted.id) &&
                  last->summary.generation == run->generation;
    return max_u64(attempt->wanted.generation, run->generation + !is_own);
}

/* The begin has no timeout, so any cleanup aborts it if this process does not get to. */
static int compose_claim(void *arg, struct state *state, struct record *record)
{
    struct claim_attempt *attempt = arg;
    struct mirror_claim *claim = attempt->claim;
    const struct run_state *run;
    TRY(state_read_run(&run, state, claim->run));
    note_read(attempt, state);
    const struct checkpoint_state *rival = find_rival(attempt, run);
    bool has_claim = run_granted_generation(run, attempt->wanted.id) != 0;
    attempt->wanted.has_yielded =
        !has_claim &&
        (attempt->is_fenced || (rival && rival->summary.step >= attempt->wanted.step));
    record->run = claim->run;
    record->save = claim->save;
    if (state_find_open(state, claim->save)) {
        record->kind = RECORD_ABORT;
        record->status = CKPT_ECANCELED;
        record->message = "it only claimed a generation";
    } else if (has_claim || attempt->wanted.has_yielded) {
        attempt->is_done = true;
    } else if (rival && !rival->has_diverged) {
        record->kind = RECORD_MIRROR;
        return record_add_id(record, rival->summary.id);
    } else {
        record->kind = RECORD_BEGIN;
        record->claim = attempt->wanted.id;
        record->generation = next_generation(attempt, run);
    }
    return CKPT_OK;
}

static int look_for_claim(void *arg, struct state *state)
{
    struct claim_attempt *attempt = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, attempt->claim->run));
    attempt->is_done = run_granted_generation(run, attempt->wanted.id) != 0 &&
                       !state_find_open(state, attempt->claim->save);
    return CKPT_OK;
}

static int look_for_successor(void *arg, struct state *state)
{
    struct claim_attempt *attempt = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, attempt->claim->run));
    struct wanted_claim wanted = mirror_claim_wanted(attempt->claim);
    attempt->is_fenced =
        uid_equal(wanted.id, attempt->wanted.id) && run->generation > wanted.generation;
    return CKPT_OK;
}

int mirror_claim_make(struct mirror_claim *claim, const cancel_flag *cancel)
{
    struct claim_attempt attempt = {.claim = claim, .wanted = mirror_claim_wanted(claim)};
    struct uid id = attempt.wanted.id;
    if (!uid_is_set(id) || attempt.wanted.has_yielded)
        return CKPT_OK;
    const char *stage = map_get(&claim->own, &id, sizeof id);
    attempt.is_again = stage == &granted;
    if (!stage) {
        TRY(random_fill(&claim->save, sizeof claim->save));
        TRY(map_put(&claim->own, &id, sizeof id, &asked));
    }
    TRY(log_look_from(&claim->remote->log, 0, look_for_claim, &attempt, cancel));
    if (!attempt.is_done)
        TRY(log_look(&claim->disk->log, look_for_successor, &attempt, cancel));
    while (!attempt.is_done)
        TRY(store_append(claim->remote, compose_claim, &attempt, cancel));
    if (!attempt.wanted.has_yielded)
        return map_put(&claim->own, &id, sizeof id, &granted);
    pthread_mutex_lock(&claim->lock);
    claim->wanted.has_yielded = uid_equal(claim->wanted.id, id);
    pthread_mutex_unlock(&claim->lock);
    return CKPT_OK;
}

#include "engine/ops/choice.h"

#include <string.h>

char *run_address(const ckpt_run *run, const char *ref)
{
    ref = ref ? ref : "latest";
    /* A metric's name may hold an '@' too. */
    bool names_run = strchr(ref, '@') && strncmp(ref, "best:", strlen("best:")) != 0;
    return names_run ? mem_strdup(ref) : mem_format("%s@%s", run->name, ref);
}

void choice_free(choice *chosen)
{
    ckpt_list_free(chosen->list);
    *chosen = (choice){0};
}

typedef struct choosing {
    ckpt_run *run;
    const char *address; /* or NULL for the newest */
    ckpt_state wanted;
    const map *passed;
    choice best, offered;
} choosing;

static int offer(choosing *job, const run_state *run, const checkpoint_state *saved)
{
    TRY(list_new(&job->offered.list));
    return list_add(job->offered.list, run, saved);
}

static int look_at_address(void *arg, state *now)
{
    choosing *job = arg;
    resolved found;
    TRY(refs_resolve(&found, now, job->address, store_ref_flags(job->run->store, 0)));
    list_warn_of_fallback(job->run->store, job->address, &found);
    job->offered.score = found.score;
    return offer(job, found.run, found.saved);
}

static int look_at_newest(void *arg, state *now)
{
    choosing *job = arg;
    if (!(store_ref_flags(job->run->store, 0) & REF_FORCE))
        TRY(state_require_whole(now, "a resume, unless forced,"));
    run_state *run;
    TRY(state_find_run(&run, now, job->run->name));
    for (size_t i = run ? run->checkpoints.count : 0; i-- > 0;) {
        const checkpoint_state *saved = &run->checkpoints.items[i];
        if (saved->state == job->wanted && !map_get(job->passed, &saved->held.save, sizeof(uid)))
            return offer(job, run, saved);
    }
    return CKPT_OK;
}

/* Whether the mirror's offer beats the local one, which wins a tie because it is nearer. */
static bool is_preferred(const choosing *job)
{
    const listed *local = chosen_item(&job->best), *remote = chosen_item(&job->offered);
    if (!local || !remote)
        return remote != NULL;
    if (uid_equal(local->said.facts.id, remote->said.facts.id))
        return local->info.state == CKPT_STATE_DAMAGED && remote->info.state == CKPT_STATE_LIVE;
    if (!job->address || !refs_is_best(job->address))
        return summary_is_after(&remote->said.facts, &local->said.facts);
    return job->offered.score != job->best.score ? job->offered.score < job->best.score
                                                 : remote->info.step < local->info.step;
}

static int consult_mirror(choosing *job, log_look_fn look)
{
    int rc = log_look(&job->run->remote->log, look, job, NULL);
    if (rc != CKPT_OK && rc != CKPT_ENOTFOUND)
        return fail_within(rc, "the mirror cannot be read");
    if (rc == CKPT_OK && is_preferred(job)) {
        choice_free(&job->best);
        job->best = job->offered;
        job->best.in_mirror = true;
        job->offered = (choice){0};
    }
    return CKPT_OK;
}

static int choose(choice *out, choosing *job, log_look_fn look)
{
    failure local = {0};
    int rc = failure_keep(&local, log_look(&job->run->store->log, look, job, NULL));
    job->best = job->offered;
    job->offered = (choice){0};
    if (job->run->remote && (rc == CKPT_OK || rc == CKPT_ENOTFOUND)) {
        rc = consult_mirror(job, look);
        if (rc == CKPT_OK && !job->best.list)
            rc = failure_raise(&local);
    }
    choice_free(&job->offered);
    if (rc != CKPT_OK)
        choice_free(&job->best);
    *out = job->best;
    return rc;
}

int choose_address(choice *out, ckpt_run *run, const char *address)
{
    return choose(out, &(choosing){.run = run, .address = address}, look_at_address);
}

int choose_newest(choice *out, ckpt_run *run, ckpt_state wanted, const map *passed)
{
    return choose(out, &(choosing){.run = run, .wanted = wanted, .passed = passed}, look_at_newest);
}

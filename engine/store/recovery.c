#include "engine/store/recovery.h"

#include "engine/pipeline/integrity.h"
#include "engine/state/admission.h"
#include "engine/store/change.h"
#include "engine/store/heartbeat.h"
#include "engine/store/hold.h"
#include "engine/store/marker.h"

#include <inttypes.h>
#include <string.h>

enum {
    /* A commit follows its root at once, so a writer that takes longer has stopped. */
    COMMIT_GRACE_MS = 3000,
    LONGEST_POLL_MS = 200
};

struct candidate {
    struct uid save;
    struct summary facts; /* without its strings and metrics */
};

struct recovery_attempt {
    struct recovery *terms;
    VEC(struct candidate) candidates;
    bool is_own;

    /* The save in hand. */
    struct manifest_reader stored;
    struct pack_list packs;
    struct uid lost_save;  /* the one that the log has for its id, if that has no root */
    struct uid holder;     /* the one that the log has for its id */
    struct open_save open; /* zero unless it is open */
    bool eligible;
};

/* A second manifest for a checkpoint counts only if the first is damaged or has been cleaned away.
 * It never undoes a removal, since it has the very contents that were removed. */
static bool is_eligible(const struct recovery_attempt *job, const struct state *now,
                        const struct run_state *run)
{
    const struct root *top = &job->stored.top;
    const struct summary *facts = &top->said.facts;
    if (now->broken_at != 0 || save_status_of(now, run, top->save) == SAVE_STATUS_ENDED)
        return false;
    const struct checkpoint_state *known = run ? run_find(run, facts->id) : NULL;
    if (known)
        return checkpoint_exists(known) && (job->is_own || known->state == CKPT_STATE_DAMAGED ||
                                            uid_equal(known->held.save, job->lost_save));
    if (job->is_own)
        return true;
    const struct checkpoint_state *latest = run ? run_last(run, false) : NULL;
    uint64_t claimed = max_u64(job->terms->generation, run ? run->generation : 0);
    return facts->generation >= claimed + facts->claims &&
           (!latest || summary_is_after(facts, &latest->facts));
}

static int look_at_candidate(void *arg, struct state *now)
{
    struct recovery_attempt *job = arg;
    const struct root *top = &job->stored.top;
    struct run_state *run;
    TRY(state_find_run(&run, now, top->said.run));
    const struct checkpoint_state *known = run ? run_find(run, top->said.facts.id) : NULL;
    const struct open_save *open = state_find_open(now, top->save);
    job->holder = known ? known->held.save : (struct uid){0};
    job->open = open ? *open : (struct open_save){0};
    job->eligible = is_eligible(job, now, run);
    return CKPT_OK;
}

static int compose_recovery(void *arg, struct state *now, struct record *change)
{
    struct recovery_attempt *job = arg;
    TRY(look_at_candidate(job, now));
    if (!job->eligible)
        return CKPT_OK;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->terms->run));
    change->kind = RECORD_COMMIT;
    uncommitted_describe(change, &job->stored, &job->packs);
    /* A resume only reads, so it must not shut the first release out of its store. */
    change->first_version = job->terms->store->format == 1 && job->stored.top.version == 1;
    change->replaces = uid_is_set(job->holder);
    change->merges = change->replaces && !change->first_version;
    change->awaits_mirror = job->terms->awaits_mirror;
    return run && !change->first_version ? supersede_held_saves(run, change) : CKPT_OK;
}

static int check_candidate(struct recovery_attempt *job)
{
    ckpt_store *store = job->terms->store;
    TRY(log_look_from(&store->log, 0, look_at_candidate, job, NULL));
    if (job->eligible || !uid_is_set(job->holder))
        return CKPT_OK;
    int rc = storage_stat(store->io, key_of_root(job->holder).text, NULL, NULL);
    if (rc != CKPT_ENOTFOUND)
        return rc;
    job->lost_save = job->holder;
    return log_look_from(&store->log, 0, look_at_candidate, job, NULL);
}

/* Clears `eligible` if the writer ends the save, or shows that it is alive. */
static int await_silence(struct recovery_attempt *job)
{
    ckpt_store *store = job->terms->store;
    struct uid save = job->open.save;
    int64_t heard_ms = job->open.began_ms, delay_ms = 10;
    TRY(heartbeat_latest(&heard_ms, store->io, save, NULL));
    int64_t left_ms = heard_ms + job->open.lease_ms - clock_wall_ms();
    int64_t due = clock_steady_ms() + (left_ms < COMMIT_GRACE_MS ? left_ms : COMMIT_GRACE_MS);
    while (job->eligible && clock_steady_ms() < due) {
        TRY(backoff_sleep(&delay_ms, LONGEST_POLL_MS, NULL));
        TRY(log_look(&store->log, look_at_candidate, job, NULL));
    }
    int64_t before_ms = heard_ms;
    TRY(heartbeat_latest(&heard_ms, store->io, save, NULL));
    job->eligible &= heard_ms == before_ms;
    return CKPT_OK;
}

static int verify_and_commit(struct recovery_attempt *job, const cancel_flag *cancel)
{
    ckpt_store *store = job->terms->store;
    const struct description *said = &job->stored.top.said;
    TRY(manifest_reader_read_parts(&job->stored, NULL, cancel));
    TRY(integrity_check(&job->stored, &(struct map){0}, store->options.threads,
                        &(struct meter){0}));
    TRY(manifest_reader_list_packs(&job->packs, &job->stored));
    TRY(store_append_or_apply(store, true, compose_recovery, job, cancel));
    if (job->eligible)
        store_warn(store, "%s@%" PRId64 " was whole, but its commit was missing: it is recovered",
                   said->run, said->facts.step);
    return CKPT_OK;
}

static void abort_candidate(struct recovery_attempt *job)
{
    VEC_FREE(&job->packs);
    manifest_reader_close(&job->stored);
}

/* One that does not verify is held, so that a person can see it and remove it. */
static int note_unrecoverable(struct recovery_attempt *job, const struct candidate *each)
{
    struct recovery *terms = job->terms;
    struct failure cause = {0};
    failure_keep(&cause, CKPT_ECORRUPT);
    TRY(log_confirm_end(&terms->store->log, NULL)); /* an abort explains what is missing */
    TRY(log_look(&terms->store->log, look_at_candidate, job, NULL));
    if (!job->eligible)
        return CKPT_OK;
    terms->unsound = (struct failure){0};
    failure_keep(&terms->unsound,
                 fail(CKPT_ECORRUPT,
                      "%s@%" PRId64 " has no commit and does not verify (%s): finish copying the "
                      "store, or see `chunkpoint repair`",
                      terms->run, each->facts.step, cause.message));
    if (terms->store->format == FORMAT_VERSION && store_check_writable(terms->store) == CKPT_OK)
        hold_or_abort(&(enum record_kind){0}, terms->store, each->save, NULL);
    return CKPT_OK;
}

static int recover_candidate(struct recovery_attempt *job, const struct candidate *each)
{
    int rc = manifest_reader_open(&job->stored, job->terms->store->io, each->save, NULL, NULL);
    if (rc != CKPT_OK)
        return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
    TRY(check_candidate(job));
    if (job->eligible && uid_is_set(job->open.save))
        TRY(await_silence(job));
    if (!job->eligible)
        return CKPT_OK;
    rc = verify_and_commit(job, NULL);
    if (rc == CKPT_OK)
        job->terms->unsound = (struct failure){0};
    return rc == CKPT_ECORRUPT ? note_unrecoverable(job, each) : rc;
}

static int note_candidate(void *arg, struct manifest_reader *stored, enum save_status how,
                          bool known)
{
    (void)how;
    (void)known;
    struct recovery_attempt *job = arg;
    const struct description *said = &stored->top.said;
    if (strcmp(said->run, job->terms->run) != 0 || *said->facts.attachment)
        return CKPT_OK;
    struct summary order = {.generation = said->facts.generation,
                            .step = said->facts.step,
                            .revision = said->facts.revision};
    return VEC_PUSH(&job->candidates, (struct candidate){stored->top.save, order});
}

static int compare_candidates(const void *a, const void *b)
{
    const struct summary *x = &((const struct candidate *)a)->facts,
                         *y = &((const struct candidate *)b)->facts;
    return summary_is_after(x, y) - summary_is_after(y, x);
}

int recovery_before_resume(struct recovery *terms)
{
    struct recovery_attempt job = {.terms = terms};
    struct object_list found = {0};
    int rc = uncommitted_list_run(&found, terms->store, terms->run, NULL);
    if (rc == CKPT_OK)
        rc = uncommitted_each(terms->store, &found, note_candidate, &job, NULL);
    VEC_FREE(&found.objects);
    VEC_SORT(&job.candidates, compare_candidates);
    for (size_t i = 0; rc == CKPT_OK && i < job.candidates.count; i++) {
        rc = recover_candidate(&job, &job.candidates.items[i]);
        abort_candidate(&job);
    }
    VEC_FREE(&job.candidates);
    return rc;
}

struct own_save {
    const char *run;
    struct uid save;
    bool ended;
};

static int look_for_own(void *arg, struct state *now)
{
    struct own_save *asked = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, asked->run));
    asked->ended = save_status_of(now, run, asked->save) == SAVE_STATUS_ENDED;
    return CKPT_OK;
}

int recovery_of_own_save(struct recovery *terms, struct uid save, const cancel_flag *cancel)
{
    struct own_save asked = {.run = terms->run, .save = save};
    TRY(log_look_from(&terms->store->log, 0, look_for_own, &asked, cancel));
    if (asked.ended)
        return CKPT_OK;
    struct recovery_attempt job = {.terms = terms, .is_own = true};
    int rc = manifest_reader_open(&job.stored, terms->store->io, save, NULL, cancel);
    if (rc == CKPT_OK)
        rc = verify_and_commit(&job, cancel);
    abort_candidate(&job);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc; /* the store has been wiped */
}

struct commit_query {
    bool has_commits;
    struct uid live; /* the save of any checkpoint that is */
};

static int look_for_commits(void *arg, struct state *now)
{
    struct commit_query *found = arg;
    for (size_t i = 0; !uid_is_set(found->live) && i < now->runs.count; i++) {
        struct run_state *run;
        TRY(state_open_run(&run, now, now->runs.items[i]));
        found->has_commits |= run->checkpoints.count > 0;
        const struct checkpoint_state *live = run_last(run, true);
        found->live = live ? live->held.save : (struct uid){0};
    }
    return CKPT_OK;
}

/* A listing may lag, so it is believed only if a checkpoint lacks its root and is live even so. */
static int look_for_saves(bool *found, ckpt_store *store, struct uid live)
{
    TRY(log_find_any_save(found, store->io, NULL));
    int rc = *found ? CKPT_OK : storage_stat(store->io, key_of_root(live).text, NULL, NULL);
    *found = rc == CKPT_OK;
    if (rc != CKPT_ENOTFOUND)
        return rc;
    struct commit_query later = {0};
    TRY(log_confirm_end(&store->log, NULL));
    TRY(log_look_from(&store->log, 0, look_for_commits, &later, NULL));
    *found = !uid_equal(later.live, live);
    return CKPT_OK;
}

/* Tools copy in the order of names: the marker, then the log, then the saves. */
int recovery_check_fresh_start(ckpt_store *store)
{
    bool had_commits = store->has_commits, has_saves = true;
    struct commit_query found = {0};
    TRY(log_look_from(&store->log, 0, look_for_commits, &found, NULL));
    if (had_commits && !found.has_commits) {
        int rc = marker_read(store, NULL); /* it may have been deleted with the rest */
        TRY(rc == CKPT_ENOTFOUND || rc == CKPT_ECORRUPT ? CKPT_OK : rc);
        had_commits = store->has_commits;
        TRY(log_confirm_end(&store->log, NULL));
        TRY(log_look_from(&store->log, 0, look_for_commits, &found, NULL));
    }
    if (uid_is_set(found.live))
        TRY(look_for_saves(&has_saves, store, found.live));
    if (has_saves && (found.has_commits || !had_commits))
        return CKPT_OK;
    return fail(CKPT_ECORRUPT,
                "the store %s has had checkpoints, but lacks its %s, so the run may not be new: "
                "finish copying the store, or run `chunkpoint repair`",
                store_address(store), has_saves ? "log" : "saves");
}

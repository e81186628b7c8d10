/* Finding the saves that may be recovered, and committing them. Every chunk is verified before the
 * commit record is appended. */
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
    struct summary summary; /* without its strings and metrics */
};

struct recovery_attempt {
    struct recovery *recovery;
    VEC(struct candidate) candidates;
    bool is_own;

    /* The save in hand. */
    struct manifest_reader manifest;
    struct pack_list packs;
    struct uid lost_save;   /* the one that the log has for its id, if that has no root */
    struct uid logged_save; /* the one that the log has for its id */
    struct open_save open;  /* zero unless it is open */
    bool eligible;
};

/* A second manifest for a checkpoint counts only if the first is damaged or has been cleaned away.
 * It never undoes a removal, since it has the very contents that were removed. */
static bool is_eligible(const struct recovery_attempt *attempt, const struct state *state,
                        const struct run_state *run)
{
    const struct root *root = &attempt->manifest.root;
    const struct summary *summary = &root->description.summary;
    if (summary_is_share(summary) && !*summary->attachment)
        return false; /* only all the nodes together can tell whether it is whole */
    if (state->broken_at != 0 || save_status_of(state, run, root->save) == SAVE_STATUS_ENDED)
        return false;
    const struct checkpoint_state *checkpoint = run ? run_find(run, summary->id) : NULL;
    if (checkpoint)
        return checkpoint_exists(checkpoint) &&
               (attempt->is_own || checkpoint->state == CKPT_STATE_DAMAGED ||
                uid_equal(checkpoint->references.save, attempt->lost_save));
    if (attempt->is_own)
        return true;
    const struct checkpoint_state *latest = run ? run_last(run, false) : NULL;
    uint64_t claimed = max_u64(attempt->recovery->generation, run ? run->generation : 0);
    return summary->generation >= claimed + summary->claims_at_commit &&
           (!latest || summary_is_after(summary, &latest->summary));
}

static int look_at_candidate(void *arg, struct state *state)
{
    struct recovery_attempt *attempt = arg;
    const struct root *root = &attempt->manifest.root;
    struct run_state *run;
    TRY(state_find_run(&run, state, root->description.run));
    const struct checkpoint_state *checkpoint =
        run ? run_find(run, root->description.summary.id) : NULL;
    const struct open_save *open = state_find_open(state, root->save);
    attempt->logged_save = checkpoint ? checkpoint->references.save : (struct uid){0};
    attempt->open = open ? *open : (struct open_save){0};
    attempt->eligible = is_eligible(attempt, state, run);
    return CKPT_OK;
}

static int compose_recovery(void *arg, struct state *state, struct record *record)
{
    struct recovery_attempt *attempt = arg;
    TRY(look_at_candidate(attempt, state));
    if (!attempt->eligible)
        return CKPT_OK;
    struct run_state *run;
    TRY(state_find_run(&run, state, attempt->recovery->run));
    record->kind = RECORD_COMMIT;
    uncommitted_describe(record, &attempt->manifest, &attempt->packs);
    /* A resume only reads, so it must not shut the first release out of its store. */
    record->first_version =
        attempt->recovery->store->format == 1 && attempt->manifest.root.version == 1;
    record->replaces = uid_is_set(attempt->logged_save);
    record->merges = record->replaces && !record->first_version;
    record->awaits_mirror = attempt->recovery->awaits_mirror;
    return run && !record->first_version ? supersede_held_saves(run, record) : CKPT_OK;
}

static int check_candidate(struct recovery_attempt *attempt)
{
    ckpt_store *store = attempt->recovery->store;
    TRY(log_look_from(&store->log, 0, look_at_candidate, attempt, NULL));
    if (attempt->eligible || !uid_is_set(attempt->logged_save))
        return CKPT_OK;
    int rc = storage_stat(store->storage, key_of_root(attempt->logged_save).text, NULL, NULL);
    if (rc != CKPT_ENOTFOUND)
        return rc;
    attempt->lost_save = attempt->logged_save;
    return log_look_from(&store->log, 0, look_at_candidate, attempt, NULL);
}

/* Clears `eligible` if the writer ends the save, or shows that it is alive. */
static int await_silence(struct recovery_attempt *attempt)
{
    ckpt_store *store = attempt->recovery->store;
    struct uid save = attempt->open.save;
    int64_t heard_ms = attempt->open.began_ms, delay_ms = 10;
    TRY(heartbeat_latest(&heard_ms, store->storage, save, NULL));
    int64_t left_ms = heard_ms + attempt->open.timeout_ms - clock_wall_ms();
    int64_t due = clock_steady_ms() + (left_ms < COMMIT_GRACE_MS ? left_ms : COMMIT_GRACE_MS);
    while (attempt->eligible && clock_steady_ms() < due) {
        TRY(backoff_sleep(&delay_ms, LONGEST_POLL_MS, NULL));
        TRY(log_look(&store->log, look_at_candidate, attempt, NULL));
    }
    int64_t before_ms = heard_ms;
    TRY(heartbeat_latest(&heard_ms, store->storage, save, NULL));
    attempt->eligible &= heard_ms == before_ms;
    return CKPT_OK;
}

static int verify_and_commit(struct recovery_attempt *attempt, const cancel_flag *cancel)
{
    ckpt_store *store = attempt->recovery->store;
    const struct description *description = &attempt->manifest.root.description;
    TRY(manifest_reader_read_parts(&attempt->manifest, NULL, cancel));
    TRY(integrity_check(&attempt->manifest, &(struct map){0}, store_threads(store),
                        &(struct meter){0}));
    TRY(manifest_reader_list_packs(&attempt->packs, &attempt->manifest));
    TRY(store_append_or_apply(store, true, compose_recovery, attempt, cancel));
    if (attempt->eligible)
        store_warn(store, "%s@%" PRId64 " was whole, but its commit was missing: it is recovered",
                   description->run, description->summary.step);
    return CKPT_OK;
}

static void close_candidate(struct recovery_attempt *attempt)
{
    VEC_FREE(&attempt->packs);
    manifest_reader_close(&attempt->manifest);
}

/* One that does not verify is held, so that a person can see it and remove it. */
static int note_unrecoverable(struct recovery_attempt *attempt, const struct candidate *candidate)
{
    struct recovery *recovery = attempt->recovery;
    struct failure cause = {0};
    failure_keep(&cause, CKPT_ECORRUPT);
    TRY(log_confirm_end(&recovery->store->log, NULL)); /* an abort explains what is missing */
    TRY(log_look(&recovery->store->log, look_at_candidate, attempt, NULL));
    if (!attempt->eligible)
        return CKPT_OK;
    recovery->unrecoverable = (struct failure){0};
    failure_keep(&recovery->unrecoverable,
                 fail(CKPT_ECORRUPT,
                      "%s@%" PRId64 " has no commit and does not verify (%s): finish copying the "
                      "store, or see `chunkpoint repair`",
                      recovery->run, candidate->summary.step, cause.message));
    if (recovery->store->format == FORMAT_VERSION &&
        store_check_writable(recovery->store) == CKPT_OK)
        hold_or_abort(&(enum record_kind){0}, recovery->store, candidate->save, NULL);
    return CKPT_OK;
}

static int recover_candidate(struct recovery_attempt *attempt, const struct candidate *candidate)
{
    int rc = manifest_reader_open(&attempt->manifest, attempt->recovery->store->storage,
                                  candidate->save, NULL, NULL);
    if (rc != CKPT_OK)
        return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
    TRY(check_candidate(attempt));
    if (attempt->eligible && uid_is_set(attempt->open.save))
        TRY(await_silence(attempt));
    if (!attempt->eligible)
        return CKPT_OK;
    rc = verify_and_commit(attempt, NULL);
    if (rc == CKPT_OK)
        attempt->recovery->unrecoverable = (struct failure){0};
    return rc == CKPT_ECORRUPT ? note_unrecoverable(attempt, candidate) : rc;
}

static int note_candidate(void *arg, struct manifest_reader *manifest, enum save_status status,
                          bool known)
{
    (void)status;
    (void)known;
    struct recovery_attempt *attempt = arg;
    const struct description *description = &manifest->root.description;
    if (strcmp(description->run, attempt->recovery->run) != 0 || *description->summary.attachment)
        return CKPT_OK;
    struct summary order = {.generation = description->summary.generation,
                            .step = description->summary.step,
                            .revision = description->summary.revision};
    return VEC_PUSH(&attempt->candidates, (struct candidate){manifest->root.save, order});
}

static int compare_candidates(const void *a, const void *b)
{
    return summary_compare(&((const struct candidate *)a)->summary,
                           &((const struct candidate *)b)->summary);
}

int recovery_before_resume(struct recovery *recovery)
{
    struct recovery_attempt attempt = {.recovery = recovery};
    struct object_list objects = {0};
    int rc = uncommitted_list_run(&objects, recovery->store, recovery->run, NULL);
    if (rc == CKPT_OK)
        rc = uncommitted_each(recovery->store, &objects, note_candidate, &attempt, NULL);
    VEC_FREE(&objects.objects);
    VEC_SORT(&attempt.candidates, compare_candidates);
    for (size_t i = 0; rc == CKPT_OK && i < attempt.candidates.count; i++) {
        rc = recover_candidate(&attempt, &attempt.candidates.items[i]);
        close_candidate(&attempt);
    }
    VEC_FREE(&attempt.candidates);
    return rc;
}

struct own_save {
    const char *run;
    struct uid save;
    bool ended;
};

static int look_for_own(void *arg, struct state *state)
{
    struct own_save *own_save = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, own_save->run));
    own_save->ended = save_status_of(state, run, own_save->save) == SAVE_STATUS_ENDED;
    return CKPT_OK;
}

int recovery_of_own_save(struct recovery *recovery, struct uid save, const cancel_flag *cancel)
{
    struct own_save own_save = {.run = recovery->run, .save = save};
    TRY(log_look_from(&recovery->store->log, 0, look_for_own, &own_save, cancel));
    if (own_save.ended)
        return CKPT_OK;
    struct recovery_attempt attempt = {.recovery = recovery, .is_own = true};
    int rc = manifest_reader_open(&attempt.manifest, recovery->store->storage, save, NULL, cancel);
    if (rc == CKPT_OK)
        rc = verify_and_commit(&attempt, cancel);
    close_candidate(&attempt);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc; /* the store has been wiped */
}

struct commit_query {
    bool has_commits;
    struct uid live; /* the save of any checkpoint that is */
};

static int look_for_commits(void *arg, struct state *state)
{
    struct commit_query *query = arg;
    for (size_t i = 0; !uid_is_set(query->live) && i < state->runs.count; i++) {
        struct run_state *run;
        TRY(state_open_run(&run, state, state->runs.items[i]));
        query->has_commits |= run->checkpoints.count > 0 || run->erased_at != 0;
        const struct checkpoint_state *live = run_last(run, true);
        query->live = live ? live->references.save : (struct uid){0};
    }
    return CKPT_OK;
}

/* A listing may lag, so it is believed only if a checkpoint lacks its root and is live even so. */
static int look_for_saves(bool *found, ckpt_store *store, struct uid live)
{
    TRY(log_find_any_save(found, store->storage, NULL));
    int rc = *found ? CKPT_OK : storage_stat(store->storage, key_of_root(live).text, NULL, NULL);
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
    struct commit_query query = {0};
    TRY(log_look_from(&store->log, 0, look_for_commits, &query, NULL));
    if (had_commits && !query.has_commits) {
        int rc = marker_read(store, NULL); /* it may have been deleted with the rest */
        TRY(rc == CKPT_ENOTFOUND || rc == CKPT_ECORRUPT ? CKPT_OK : rc);
        had_commits = store->has_commits;
        TRY(log_confirm_end(&store->log, NULL));
        TRY(log_look_from(&store->log, 0, look_for_commits, &query, NULL));
    }
    if (uid_is_set(query.live))
        TRY(look_for_saves(&has_saves, store, query.live));
    if (has_saves && (query.has_commits || !had_commits))
        return CKPT_OK;
    return fail(CKPT_ECORRUPT,
                "the store %s has had checkpoints, but lacks its %s, so the run may not be new: "
                "finish copying the store, or run `chunkpoint repair`",
                store_address(store), has_saves ? "log" : "saves");
}

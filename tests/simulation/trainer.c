#include "tests/simulation/trainer.h"

#include "tests/simulation/actors.h"
#include "tests/simulation/harm.h"
#include "tests/simulation/share.h"
#include "tests/simulation/store.h"
#include "tests/simulation/tally.h"

#include <math.h>
#include <string.h>

/* On a full disk, a resume recovers a save for itself alone. */
static void check_resumed(const struct manifest *first, struct ref wanted, struct horizon since)
{
    int number = first ? model_find(first->id) : NONE;
    if (first && !number)
        require(process_self()->job->met_full_disk && wanted.kind == BY_LATEST,
                "a resume gave a save that was never committed");
    else
        check_resolved(wanted, number, since);
}

/* A save without a commit that does not verify is no reason to start afresh either. */
static unsigned damage_in_saves(int run, struct horizon since)
{
    const struct manifest *manifest;
    for (size_t i = 0; (manifest = ledger_at(i)); i++)
        if (manifest->first->request->target.run == run && harm_touches(manifest, since.time))
            return DAMAGED;
    return damage_in_run(run, since);
}

int trainer_resume(const struct manifest **resumed, const struct trainer *trainer,
                   struct ref wanted, struct horizon since, unsigned refusals)
{
    struct share own;
    share_init(&own, share_common_parts(), trainer->rank, process_self()->job->world_size);
    struct address from = address_of(wanted);
    ckpt_resume_options options = {.struct_size = sizeof options,
                                   .ref = from.text,
                                   .pieces = own.pieces,
                                   .piece_count = own.count,
                                   .flags = CKPT_RESUME_ALLOW_UNUSED};
    ckpt_checkpoint *checkpoint;
    struct failure result = {0};
    int rc = failure_keep(&result, ckpt_run_resume(&checkpoint, trainer->run, &options));
    bool is_modelled = model_follows(trainer->where);
    *resumed = checkpoint ? ledger_identify(ckpt_checkpoint_info(checkpoint)) : NULL;
    if (succeeds("resume", rc, refusals | (is_modelled ? damage_in_saves(wanted.run, since) : 0))) {
        if (is_modelled)
            check_resumed(*resumed, wanted, since);
        if (*resumed)
            share_check(&own, (*resumed)->request->bytes);
    }
    ckpt_checkpoint_close(checkpoint);
    share_free(&own);
    return failure_raise(&result);
}

static int submit(ckpt_op **op, ckpt_run *run, const struct request *request,
                  const struct share *own)
{
    struct address base = {""};
    if (request->base)
        base = address_by_id(model_checkpoint(request->base)->stored);
    ckpt_metric metrics[] = {{"loss", request->loss}, {"norm", request->diverged ? NAN : 1}};
    ckpt_save_options options = {.struct_size = sizeof options,
                                 .flags = (request->force ? CKPT_SAVE_OVERWRITE : 0) |
                                          (one_in(4) ? CKPT_SAVE_BLOCKING : 0),
                                 .metrics = metrics,
                                 .metric_count = COUNT_OF(metrics),
                                 .tags = request->tag >= 0 ? &tag_names[request->tag] : NULL,
                                 .tag_count = request->tag >= 0,
                                 .metadata = request->loss % 4 ? NULL : "{}",
                                 .base = request->base ? base.text : NULL};
    ckpt_save *save;
    TRY(ckpt_save_begin(&save, run, request->target.value, &options));
    ckpt_save_add(save, own->pieces, own->count);
    return ckpt_save_submit(op, save);
}

static void check_saved(const struct trainer *trainer, const struct request *request, ckpt_op *op)
{
    ckpt_progress progress = CKPT_PROGRESS_INIT;
    ckpt_op_progress(&progress, op);
    const struct manifest *stored = ledger_of_request(request);
    require(stored && strcmp(progress.id, uid_hex(stored->id).text) == 0,
            "a save gave another checkpoint's id");
    if (trainer->rank == 0 && model_follows(trainer->where))
        harm_check_save(stored);
    tally(REUSE, trainer->rank == 0 && stored->reuses);
}

bool trainer_save(const struct trainer *trainer, struct request *request, unsigned refusals)
{
    const struct job *job = process_self()->job;
    struct share own;
    share_init(&own, trainer->leaves_copies ? WEIGHTS | CURSOR : share_parts_of(request->bytes),
               trainer->rank, job->world_size);
    share_fill(&own, request->bytes);
    request->made_at = (int64_t)min_u64((uint64_t)request->made_at, (uint64_t)world_now());
    ckpt_op *op = NULL;
    int rc = submit(&op, trainer->run, request, &own);
    share_free(&own);
    if (rc == CKPT_OK && store_weather()->failure && one_in(16)) {
        actor_idle(20);
        store_note_trouble("a save is canceled");
        ckpt_op_cancel(op);
    }
    if (rc == CKPT_OK)
        rc = job->blind_ranks ? ckpt_run_wait(trainer->run, CKPT_FOREVER)
                              : ckpt_op_wait(op, CKPT_FOREVER);

    /* A loss that shows only after the capture fails the save. */
    bool is_modelled = model_follows(trainer->where);
    bool saved = succeeds("save", rc,
                          refusals | (store_is_troubled() ? CANCELED : 0) |
                              (is_modelled && harm_was_done() ? DAMAGED : 0));
    /* A save that was given up on as stuck says that it may count all the same. */
    bool in_doubt = rc != CKPT_OK && strstr(ckpt_error_message(), "counts only if");
    if (is_modelled && !process_self()->dead)
        model_see_answer(request, in_doubt ? CKPT_EUNKNOWN : rc);
    if (saved)
        check_saved(trainer, request, op);
    ckpt_op_close(op);
    return saved;
}

struct trainer trainer_open(ckpt_store *store, enum site where, int run,
                            const struct keeping *rules)
{
    static struct job jobs[16]; /* more than one seed has */
    static size_t used;
    struct job *job = process_self()->job = &jobs[used++ % COUNT_OF(jobs)];
    *job = (struct job){
        .world_size = 1, .sets_policy = rules, .rules = rules ? *rules : (struct keeping){0}};
    ckpt_rule given[3];
    ckpt_run_options options = {.struct_size = sizeof options,
                                .flags = rules ? CKPT_RUN_SET_POLICY : 0,
                                .rules = given,
                                .rule_count = rules_of(given, job->rules)};
    struct trainer trainer = {.where = where};
    succeeds("open run", ckpt_run_open(&trainer.run, store, run_names[run], &options), 0);
    return trainer;
}

void trainer_close(struct trainer *trainer)
{
    succeeds("close run", ckpt_run_close(trainer->run), 0);
}

struct request *request_to_save(int run, const struct request *before)
{
    struct request *request = request_new();
    request->target = (struct ref){BY_STEP, run, before ? before->target.value + 1 : 1};
    request->bytes = any_variants();
    return request;
}

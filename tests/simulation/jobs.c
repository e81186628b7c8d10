/* Writers. The ranks of a job follow one script, which is drawn before they start. */
#include "tests/simulation/actors.h"
#include "tests/simulation/client.h"
#include "tests/simulation/comm.h"
#include "tests/simulation/store.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    MOST_SAVES = 5
};

typedef struct script {
    job facts;
    int run;
    enum {
        WITH_COLLECTIVES,
        WITH_GATHERS,
        WITHOUT_COLLECTIVES
    } style;
    bool resumes, must_succeed;
    ref resumes_from;
    int64_t starts_at;
    size_t save_count;
    request *saves[MOST_SAVES]; /* each is drawn by the first rank to get there */
    char name[24];
    network ranks;
    uint32_t joined, left;
} script;

static request *draw_save(const script *plan, const request *before, int64_t first_step)
{
    request *asked = request_new();
    asked->target = (ref){BY_STEP, plan->run, before ? before->target.value + 1 : first_step};
    asked->bytes.weights = (unsigned)random_below(3);
    asked->bytes.frozen = one_in(8);
    asked->bytes.cursor = (unsigned)random_below(4);
    if (plan->must_succeed)
        return asked;
    if (plan->facts.imports) {
        asked->target.value = (int64_t)random_below(8);
    } else if (before && one_in(8)) {
        asked->target = before->target;
        asked->bytes = before->bytes;
        asked->may_merge = true;
    }
    asked->tag = one_in(6) ? (int)random_below(TAGS) : -1;
    asked->force = plan->facts.imports || (!before && !plan->resumes) ? one_in(2) : one_in(16);
    asked->base = one_in(10) ? any_checkpoint() : NONE;
    return asked;
}

static int submit(ckpt_op **op, ckpt_run *run, const request *asked, const ckpt_piece *pieces,
                  size_t count)
{
    address base = {""};
    if (asked->base)
        base =
            address_of((ref){BY_ID, model_checkpoint(asked->base)->save->target.run, asked->base});
    ckpt_save_options options = {.struct_size = sizeof options,
                                 .flags = (asked->force ? CKPT_SAVE_OVERWRITE : 0) |
                                          (one_in(4) ? CKPT_SAVE_BLOCKING : 0),
                                 .metrics = &(ckpt_metric){"loss", asked->loss},
                                 .metric_count = 1,
                                 .tags = asked->tag >= 0 ? &tag_names[asked->tag] : NULL,
                                 .tag_count = asked->tag >= 0,
                                 .metadata = asked->loss % 4 ? NULL : "{}",
                                 .base = asked->base ? base.text : NULL};
    ckpt_save *save;
    TRY(ckpt_save_begin(&save, run, asked->target.value, &options));
    ckpt_save_add(save, pieces, count);
    return ckpt_save_submit(op, save);
}

static void check_saved(const request *asked, ckpt_op *op)
{
    ckpt_progress progress = CKPT_PROGRESS_INIT;
    ckpt_op_progress(&progress, op);
    require(model_find(progress.id) == asked->checkpoint, "a save gave another checkpoint's id");
}

static void save_once(const script *plan, ckpt_run *run, uint32_t rank, request *asked)
{
    share own;
    share_init(&own, rank, plan->facts.world_size);
    share_fill(&own, asked->bytes);
    size_t count = 3;
    if (plan->style == WITHOUT_COLLECTIVES && rank > 0)
        own.pieces[1] = own.pieces[--count];
    ckpt_op *op = NULL;
    int rc = submit(&op, run, asked, own.pieces, count);
    share_free(&own);
    if (rc == CKPT_OK && store_weather()->failure && one_in(16)) {
        actor_idle(20);
        store_note_trouble("a save is canceled");
        ckpt_op_cancel(op);
    }
    if (rc == CKPT_OK)
        rc = plan->facts.blind_ranks ? ckpt_run_wait(run, CKPT_FOREVER)
                                     : ckpt_op_wait(op, CKPT_FOREVER);

    unsigned refusals = EXISTS | CONFLICT | (asked->base ? NOT_FOUND : 0);
    bool saved = succeeds("save", rc,
                          plan->must_succeed ? 0 : refusals | (store_is_troubled() ? CANCELED : 0));
    /* A save that was given up on as stuck says that it may count all the same. A second save at
     * one step needs nothing from the other ranks, so only rank 0 can tell that it has failed. */
    bool in_doubt = rc != CKPT_OK && (strstr(ckpt_error_message(), "counts only if") ||
                                      (rank > 0 && asked->may_merge));
    if (!process_self()->dead)
        model_see_answer(asked, in_doubt ? CKPT_EUNKNOWN : rc);
    if (saved)
        check_saved(asked, op);
    ckpt_op_close(op);
}

/* Sets `*step` to the first that the job should save. */
static bool resume(int64_t *step, const script *plan, ckpt_run *run, uint32_t rank, uint64_t since)
{
    share own;
    share_init(&own, rank, plan->facts.world_size);
    address from = address_of(plan->resumes_from);
    ckpt_resume_options options = {.struct_size = sizeof options,
                                   .ref = from.text,
                                   .pieces = own.pieces,
                                   .piece_count = 2,
                                   .flags = CKPT_RESUME_ALLOW_UNUSED};
    ckpt_checkpoint *resumed;
    int rc = ckpt_run_resume(&resumed, run, &options);
    if (succeeds("resume", rc, plan->must_succeed ? 0 : NOT_FOUND)) {
        int number = resumed ? model_find(ckpt_checkpoint_info(resumed)->id) : NONE;
        check_resolved(plan->resumes_from, number, since);
        if (resumed)
            share_check(&own, 2, number);
    }
    *step = resumed ? ckpt_checkpoint_info(resumed)->step + 1 : 1;
    ckpt_checkpoint_close(resumed);
    share_free(&own);
    return rc == CKPT_OK;
}

static ckpt_run *open_run(script *plan, ckpt_store *store, uint32_t rank)
{
    ckpt_comm comm = comm_join(&plan->ranks, rank, plan->facts.world_size);
    ckpt_rule rules[3];
    ckpt_run_options options = {
        .struct_size = sizeof options,
        .flags = (plan->facts.imports ? CKPT_RUN_IMPORT : 0) |
                 (plan->facts.sets_policy ? CKPT_RUN_SET_POLICY : 0) |
                 (plan->style == WITH_GATHERS ? CKPT_RUN_GATHER : 0),
        .comm = plan->facts.world_size > 1 ? &comm : NULL,
        .rules = rules,
        .rule_count = plan->facts.sets_policy ? rules_of(rules, plan->facts.rules) : 0};
    if (plan->style == WITHOUT_COLLECTIVES) {
        comm.all_gather = comm.fan_in = comm.fan_out = NULL;
        comm.exchange = NULL;
        options.job = plan->name;
    }
    ckpt_run *run;
    succeeds("open run", ckpt_run_open(&run, store, run_names[plan->run], &options), 0);
    ckpt_role role = CKPT_ROLE_INIT; /* a rank that fails to reach the store just now stays blind */
    if (run && ckpt_run_role(&role, run) == CKPT_OK)
        plan->facts.blind_ranks = role.blind_ranks;
    return run;
}

static void train(script *plan, ckpt_run *run, uint32_t rank, uint64_t since)
{
    int64_t step = 3;
    if (plan->resumes && !resume(&step, plan, run, rank, since))
        return;
    for (size_t i = 0; i < plan->save_count && !process_self()->dead; i++) {
        if (!plan->saves[i])
            plan->saves[i] = draw_save(plan, i > 0 ? plan->saves[i - 1] : NULL, step);
        if (one_in(2))
            actor_idle(30);
        save_once(plan, run, rank, plan->saves[i]);
    }
}

static void *act_as_rank(void *arg)
{
    script *plan = arg;
    uint32_t rank = plan->joined++;
    world_wait(NULL, plan->starts_at);
    uint64_t since = client_horizon();
    ckpt_store *store = client_open(0);
    if (plan->style == WITH_GATHERS && rank > 0 && store_is_troubled() && one_in(3))
        process_self()->cut_off_until = world_now() + 2 * TIMEOUT_MS * MS;
    ckpt_run *run = store ? open_run(plan, store, rank) : NULL;
    if (run)
        train(plan, run, rank, since);
    if (process_self()->dead)
        comm_leave(&plan->ranks, rank);
    succeeds("close run", ckpt_run_close(run), 0);
    comm_leave(&plan->ranks, rank);
    ckpt_store_close(store);
    if (++plan->left == plan->facts.world_size)
        network_free(&plan->ranks);
    return NULL;
}

static script *script_new(int run)
{
    static script scripts[16]; /* more than one seed has */
    static size_t used;
    script *plan = &scripts[used++ % COUNT_OF(scripts)];
    *plan = (script){.run = run, .resumes_from = {BY_LATEST, run, 0}, .starts_at = world_now()};
    return plan;
}

static void start_ranks(script *plan)
{
    bool has_catalog = one_in(plan->facts.imports ? 2 : 8);
    for (uint32_t rank = 0; rank < plan->facts.world_size; rank++) {
        process *made = actor_start(plan->facts.imports ? "importer" : "job", act_as_rank, plan);
        made->job = &plan->facts;
        made->has_catalog = has_catalog && (rank == 0 || one_in(2));
    }
}

void job_start(int run)
{
    script *plan = script_new(run);
    plan->facts.imports = one_in(5);
    plan->facts.sets_policy = !one_in(3);
    plan->facts.rules = any_policy();
    plan->facts.world_size = one_in(2) ? 1 : 2 + one_in(3);
    if (plan->facts.world_size > 1 && one_in(2))
        plan->style = one_in(2) ? WITH_GATHERS : WITHOUT_COLLECTIVES;
    plan->resumes = !plan->facts.imports && plan->style != WITHOUT_COLLECTIVES && !one_in(6);
    if (one_in(8))
        plan->resumes_from.kind = BY_BEST; /* a rollback */
    plan->starts_at += (int64_t)random_below(200 * (uint64_t)store_weather()->latency);
    plan->save_count = 1 + random_below(MOST_SAVES);
    snprintf(plan->name, sizeof plan->name, "%" PRIu64, random_below(UINT64_MAX));
    start_ranks(plan);
}

void job_start_last(int run)
{
    script *plan = script_new(run);
    plan->facts.world_size = 1;
    plan->resumes = plan->must_succeed = true;
    plan->save_count = 1;
    start_ranks(plan);
}

/* Writers. The ranks of a job follow one script, which is drawn before they start. */
#include "tests/simulation/actors.h"
#include "tests/simulation/client.h"
#include "tests/simulation/comm.h"
#include "tests/simulation/share.h"
#include "tests/simulation/store.h"
#include "tests/simulation/trainer.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    MOST_SAVES = 5
};

struct script {
    struct job job;
    int run;
    enum {
        WITH_COLLECTIVES,
        WITH_GATHERS,
        WITHOUT_COLLECTIVES
    } style;
    bool resumes;
    struct ref resumes_from;
    int64_t starts_at;
    size_t save_count;
    struct request *saves[MOST_SAVES]; /* each is drawn by the first rank to get there */
    char name[24];
    struct network ranks;
    uint32_t joined, left;
};

/* `before` is what the job has saved or resumed last, if anything. */
static struct request *draw_save(const struct script *plan, const struct request *before)
{
    struct request *request = request_new();
    request->target = (struct ref){BY_STEP, plan->run,
                                   before          ? before->target.value + 1
                                   : plan->resumes ? 1
                                                   : 3};
    request->bytes = any_variants();
    request->diverged = one_in(before && before->diverged ? 2 : 12);
    request->tag = one_in(6) ? (int)random_below(TAGS) : -1;
    request->force = plan->job.imports || (!before && !plan->resumes) ? one_in(2) : one_in(16);
    request->base = one_in(10) ? any_checkpoint() : NONE;
    if (plan->job.imports) {
        request->target.value = (int64_t)random_below(8);
    } else if (before && one_in(5)) {
        request->target = before->target;
        request->bytes = one_in(2) ? before->bytes : request->bytes;
    }
    return request;
}

static ckpt_run *open_run(struct script *plan, ckpt_store *store, uint32_t rank)
{
    ckpt_comm comm = comm_join(&plan->ranks, rank, plan->job.world_size);
    ckpt_rule rules[3];
    ckpt_run_options options = {.struct_size = sizeof options,
                                .flags = (plan->job.imports ? CKPT_RUN_IMPORT : 0) |
                                         (plan->job.sets_policy ? CKPT_RUN_SET_POLICY : 0) |
                                         (plan->style == WITH_GATHERS ? CKPT_RUN_GATHER : 0),
                                .comm = plan->job.world_size > 1 ? &comm : NULL,
                                .rules = rules,
                                .rule_count =
                                    plan->job.sets_policy ? rules_of(rules, plan->job.rules) : 0};
    if (plan->style == WITHOUT_COLLECTIVES) {
        comm.all_gather = comm.fan_in = comm.fan_out = NULL;
        comm.exchange = NULL;
        options.job = plan->name;
    }
    ckpt_run *run;
    succeeds("open run", ckpt_run_open(&run, store, run_names[plan->run], &options), 0);
    ckpt_role role = CKPT_ROLE_INIT; /* a rank that fails to reach the store just now stays blind */
    if (run && ckpt_run_role(&role, run) == CKPT_OK)
        plan->job.blind_ranks = role.blind_ranks;
    return run;
}

static void train(struct script *plan, const struct trainer *trainer, struct horizon since)
{
    const struct manifest *resumed = NULL;
    if (plan->resumes &&
        trainer_resume(&resumed, trainer, plan->resumes_from, since, NOT_FOUND) != CKPT_OK)
        return;
    const struct request *before = resumed ? resumed->request : NULL;
    for (size_t i = 0; i < plan->save_count && !process_self()->dead; before = plan->saves[i++]) {
        if (!plan->saves[i])
            plan->saves[i] = draw_save(plan, before);
        if (one_in(2))
            actor_idle(30);
        trainer_save(trainer, plan->saves[i],
                     EXISTS | CONFLICT | (plan->saves[i]->base ? NOT_FOUND : 0));
    }
}

static void *act_as_rank(void *arg)
{
    struct script *plan = arg;
    uint32_t rank = plan->joined++;
    world_wait(NULL, plan->starts_at);
    struct horizon since = client_horizon();
    ckpt_store *store = client_open(HOME, 0);
    if (plan->style == WITH_GATHERS && rank > 0 && store_is_troubled() && one_in(3))
        process_self()->cut_off_until = world_now() + 2 * TIMEOUT_MS * MS;
    ckpt_run *run = store ? open_run(plan, store, rank) : NULL;
    if (run)
        train(plan,
              &(struct trainer){HOME, run, rank, plan->style == WITHOUT_COLLECTIVES && rank > 0},
              since);
    if (process_self()->dead)
        comm_leave(&plan->ranks, rank);
    succeeds("close run", ckpt_run_close(run), 0);
    comm_leave(&plan->ranks, rank);
    ckpt_store_close(store);
    if (++plan->left == plan->job.world_size)
        network_free(&plan->ranks);
    return NULL;
}

static struct script *script_new(int run)
{
    static struct script scripts[16]; /* more than one seed has */
    static size_t used;
    struct script *plan = &scripts[used++ % COUNT_OF(scripts)];
    *plan =
        (struct script){.run = run, .resumes_from = {BY_LATEST, run, 0}, .starts_at = world_now()};
    return plan;
}

static void start_ranks(struct script *plan)
{
    bool has_catalog = one_in(plan->job.imports ? 2 : 8);
    for (uint32_t rank = 0; rank < plan->job.world_size; rank++) {
        struct process *process =
            actor_start(plan->job.imports ? "importer" : "job", act_as_rank, plan);
        process->job = &plan->job;
        process->has_catalog = has_catalog && (rank == 0 || one_in(2));
    }
}

void job_start(int run, struct keeping script_rules)
{
    struct script *plan = script_new(run);
    plan->job.imports = one_in(5);
    plan->job.sets_policy = !one_in(3);
    plan->job.rules = one_in(2) ? script_rules : any_policy();
    plan->job.world_size = one_in(2) ? 1 : 2 + one_in(3);
    if (plan->job.world_size > 1 && one_in(2))
        plan->style = one_in(2) ? WITH_GATHERS : WITHOUT_COLLECTIVES;
    plan->resumes = !plan->job.imports && plan->style != WITHOUT_COLLECTIVES && !one_in(6);
    if (one_in(8))
        plan->resumes_from.kind = BY_BEST; /* a rollback */
    plan->starts_at += (int64_t)random_below(300 * (uint64_t)store_weather()->latency);
    plan->save_count = 1 + random_below(MOST_SAVES);
    snprintf(plan->name, sizeof plan->name, "%" PRIu64, random_below(UINT64_MAX));
    start_ranks(plan);
}

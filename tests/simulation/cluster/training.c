#include "tests/simulation/cluster/training.h"

#include "base/text.h"
#include "tests/simulation/actors.h"
#include "tests/simulation/client.h"
#include "tests/simulation/cluster/promises.h"
#include "tests/simulation/share.h"
#include "tests/simulation/store.h"
#include "tests/simulation/tally.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    MOST_SAVES = 4,
    REFUSED = 1u << CKPT_EACCESS
};

/* What all ranks do around one save. It is drawn by the first to get there. */
struct turn {
    struct attempt *save;
    bool blocks, asks_if_due, awaits_mirror, scores_before_wait;
    uint32_t scorer;
    int first_answer; /* with `answers` */
    unsigned answers;
};

struct script {
    struct launch *launch;
    bool is_last;
    bool leaves_wait_to_close;
    int64_t outage; /* for which the mirror is out of reach once the job has resumed */
    int64_t starts_at;
    size_t turn_count;
    struct turn turns[MOST_SAVES];
    unsigned resumes; /* that have succeeded, rank by rank */
    struct network network;
    struct process *processes[MOST_RANKS];
    uint32_t left;
};

struct rank {
    struct script *script;
    uint32_t number;
    ckpt_store *disk, *mirror;
    ckpt_run *run;
    struct version *resumed;
};

static unsigned refusals_now(void)
{
    return store_is_troubled() ? REFUSED : 0;
}

/* A save or a copy is also given up on if its writer seems to be dead. */
static bool job_succeeds(const struct rank *rank, const char *call, int status, unsigned refusals)
{
    const struct launch *launch = rank->script->launch;
    promise_no_fence(launch, status);
    bool may_clash =
        launch_has_rival(launch) || launch_meets_removal(launch) || store_is_troubled();
    return succeeds(call, status, refusals | refusals_now() | (may_clash ? CONFLICT : 0));
}

/* ---- Opening and resuming ---- */

static bool open_run(struct rank *rank)
{
    struct launch *launch = rank->script->launch;
    if (!(rank->disk = client_open(launch->disk_of[rank->number], 0)) ||
        (launch->has_mirror && !(rank->mirror = client_open(MIRROR, 0))))
        return false;
    ckpt_comm comm = comm_join(&rank->script->network, rank->number, launch->job.world_size);
    comm.exchange = launch->has_exchange ? comm.exchange : NULL;
    bool has_own_rules = launch->has_mirror && facts.mirror_has_own_rules;
    ckpt_rule rules[3], mirror_rules[3];
    ckpt_run_options options = {
        .struct_size = sizeof options,
        .flags = CKPT_RUN_SET_POLICY | (launch->has_mirror ? 0 : CKPT_RUN_NODE_LOCAL) |
                 (has_own_rules ? CKPT_RUN_SET_MIRROR_POLICY : 0),
        .comm = launch->job.world_size > 1 ? &comm : NULL,
        .rules = rules,
        .rule_count = rules_of(rules, facts.rules),
        .mirror = rank->mirror,
        .mirror_rules = mirror_rules,
        .mirror_rule_count = has_own_rules ? rules_of(mirror_rules, facts.mirror_rules) : 0};
    int rc = ckpt_run_open(&rank->run, rank->disk, RUN_NAME, &options);
    return job_succeeds(rank, "open run", rc, facts_have_two_roots() ? CONFLICT : 0);
}

static int restore(void *arg, ckpt_checkpoint *checkpoint)
{
    struct rank *rank = arg;
    const ckpt_info *info = ckpt_checkpoint_info(checkpoint);
    struct uid id;
    text_to_bytes(&id, sizeof id, info->id);
    rank->resumed = version_see(id, info->metrics, info->metric_count);
    const struct attempt *save = rank->resumed->save;
    require(info->step == save->step && info->world_size == save->launch->job.world_size,
            "a checkpoint is not described as it was saved");
    struct share own;
    share_init(&own, share_common_parts() | (rank->number < info->world_size ? CURSOR : 0),
               rank->number, rank->script->launch->job.world_size);
    int rc = ckpt_checkpoint_scatter(checkpoint, own.pieces, own.count);
    if (rc == CKPT_OK && !process_self()->dead)
        share_check(&own, save->bytes);
    share_free(&own);
    return rc;
}

static bool was_warned(ckpt_store *disk)
{
    bool warned = false;
    for (char text[1024]; ckpt_store_next_warning(disk, text, sizeof text);) {
        world_trace("warning", strstr(text, "node ") ? "" : text, 0);
        bool sets_aside = strstr(text, "is not part of the history");
        tally(SET_ASIDE, sets_aside);
        warned |= sets_aside || text_starts_with(text, "resumed from");
    }
    return warned;
}

static bool resume(struct rank *rank)
{
    struct script *script = rank->script;
    struct launch *launch = script->launch;
    ckpt_resume_options options = {
        .struct_size = sizeof options, .restore = restore, .restore_arg = rank};
    ckpt_checkpoint *checkpoint;
    int rc = ckpt_run_resume(&checkpoint, rank->run, &options);
    tally(RESUME_REFUSED, rc != CKPT_OK && strstr(ckpt_error_message(), "cannot start fresh"));
    bool cannot_relay =
        !launch->has_exchange && rc != CKPT_OK && strstr(ckpt_error_message(), "exchange");
    bool resumes =
        succeeds("resume", rc,
                 refusals_now() | promise_resume_refusals(launch) | (cannot_relay ? 1u << rc : 0));
    const struct version *resumed = checkpoint ? rank->resumed : NULL;
    if (resumes) {
        world_trace("resumed", resumed ? uid_hex(resumed->id).text : "",
                    (uint64_t)version_step(resumed) + 1);
        require(script->resumes++ == 0 || launch->resumed == resumed,
                "the ranks resumed different checkpoints");
        launch->resumed = resumed;
    }
    if (resumes && rank->number == 0)
        promise_resume(launch, resumed, was_warned(rank->disk));
    ckpt_checkpoint_close(checkpoint);
    return resumes;
}

/* ---- Saving ---- */

static int64_t highest_step(void)
{
    int64_t step = 0;
    VEC_EACH (attempt, &facts.attempts)
        step = attempt->step > step ? attempt->step : step;
    return step;
}

static void draw_turn(struct turn *turn, const struct script *script, const struct attempt *before)
{
    struct attempt *save = turn->save = attempt_new(script->launch);
    save->step = (script->is_last ? highest_step() : before ? before->step : 0) + 1;
    save->bytes = any_variants();
    save->bytes.optimizer = 1 + one_in(4);
    save->loss = (int)((1 + random_below(1000)) * MOST_ATTEMPTS + facts.attempts.count - 1);
    if (before && !script->is_last && one_in(6)) {
        save->step = before->step;
        save->bytes = one_in(2) ? before->bytes : save->bytes;
        save->loss = NO_LOSS;
    }
    save->is_scored_late = save->loss != NO_LOSS && one_in(3);
    turn->scorer = (uint32_t)random_below(script->launch->job.world_size);
    /* On one disk, a step does not name a save that is in flight. */
    turn->scores_before_wait = __builtin_popcount(script->launch->disks) > 1 && one_in(3);
    turn->blocks = one_in(5);
    turn->asks_if_due = one_in(4);
    turn->awaits_mirror = script->launch->has_mirror && one_in(5);
}

static int submit(ckpt_op **op, const struct rank *rank, const struct turn *turn)
{
    const struct attempt *attempt = turn->save;
    ckpt_metric metrics[] = {{"serial", (double)(attempt - facts.attempts.items)},
                             {"loss", attempt->loss}};
    ckpt_save_options options = {.struct_size = sizeof options,
                                 .flags = turn->blocks ? CKPT_SAVE_BLOCKING : 0,
                                 .metrics = metrics,
                                 .metric_count =
                                     attempt->loss == NO_LOSS || attempt->is_scored_late ? 1 : 2};
    ckpt_save *save;
    TRY(ckpt_save_begin(&save, rank->run, attempt->step, &options));
    struct share own;
    share_init(&own, share_common_parts() | CURSOR, rank->number, attempt->launch->job.world_size);
    share_fill(&own, attempt->bytes);
    ckpt_save_add(save, own.pieces, own.count);
    int rc = ckpt_save_submit(op, save);
    share_free(&own);
    return rc;
}

static void score(const struct rank *rank, const struct turn *turn)
{
    struct attempt *save = turn->save;
    if (!save->is_scored_late || rank->number != turn->scorer)
        return;
    char step[24];
    snprintf(step, sizeof step, "%" PRId64, save->step);
    int rc = ckpt_run_set_metrics(rank->run, step, &(ckpt_metric){"loss", save->loss}, 1);
    save->has_been_scored = succeeds("set metrics", rc, NOT_FOUND | refusals_now());
    tally(LATE_METRIC,
          save->has_been_scored && save->launch->disk_of[rank->number] != save->launch->disk_of[0]);
}

static void check_acknowledged(struct attempt *save, ckpt_op *op)
{
    ckpt_progress progress = CKPT_PROGRESS_INIT;
    ckpt_op_progress(&progress, op);
    struct version *version = version_named(progress.id);
    require(version && version->save->step == save->step &&
                (!save->acknowledged || save->acknowledged == version),
            "a save gave another checkpoint's id");
    unsigned disks = save->launch->disks;
    require((version->reached & disks) == disks, "a save was acknowledged without every share");
    require(version->save == save || (version->save->bytes.weights == save->bytes.weights &&
                                      version->save->bytes.frozen == save->bytes.frozen &&
                                      version->save->bytes.cursor == save->bytes.cursor),
            "a save was taken for a repeat of other contents");
    tally(version->save == save ? NODES_SAVE : NODES_REPEAT, __builtin_popcount(disks) > 1);
    save->acknowledged = version;
    version->acknowledged_at = (int64_t)min_u64(version->acknowledged_at, world_now());
}

/* Its step may be taken by another job, or by a save of its own whose outcome it never heard. */
static unsigned step_refusals(const struct attempt *save)
{
    bool is_taken = launch_has_rival(save->launch) || launch_meets_removal(save->launch) ||
                    facts_have_two_roots();
    VEC_EACH (other, &facts.attempts)
        is_taken |= other < save && other->launch == save->launch && other->step == save->step &&
                    (!other->acknowledged || other->was_in_doubt);
    return is_taken ? EXISTS : 0;
}

/* A rank that has lost the others, or its store, may be left in doubt. */
static void take_answer(const struct rank *rank, struct turn *turn, ckpt_op *op, int status)
{
    struct attempt *save = turn->save;
    bool in_doubt = status == CKPT_EUNKNOWN ||
                    (status != CKPT_OK && strstr(ckpt_error_message(), "counts only if"));
    tally(DISK_REFUSES, status == CKPT_EACCESS || status == CKPT_ENOSPACE);
    /* A rank cancels a save that its disk has hung under. */
    unsigned canceled = store_is_troubled() ? CANCELED : 0;
    if (job_succeeds(rank, "save", status, step_refusals(save) | canceled))
        check_acknowledged(save, op);
    if (process_self()->dead)
        return;
    save->was_in_doubt |= in_doubt;
    save->was_refused |= status != CKPT_OK && !in_doubt;
    save->has_failed |= status != CKPT_OK && !in_doubt && status != CKPT_ECONFLICT;
    require(!save->was_refused || !save->acknowledged, "a save succeeded on some ranks only");
    require(turn->answers++ == 0 || turn->first_answer == status || store_is_troubled(),
            "the ranks got different outcomes");
    turn->first_answer = status;
}

/* A rival may remove a share while rank 0 waits for it, or a delivered one may be lost. */
static unsigned mirror_refusals(const struct launch *launch)
{
    return (holdings_were_harmed() ? DAMAGED | 1u << CKPT_EIO : 0) |
           (launch_has_rival(launch) || holdings_were_harmed() ? 1u << CKPT_ETIMEDOUT : 0);
}

static void await_mirror(const struct rank *rank)
{
    int64_t since = world_now();
    ckpt_op *op;
    int rc = client_finish(ckpt_run_await_mirror(&op, rank->run), &op);
    if (job_succeeds(rank, "await mirror", rc, mirror_refusals(rank->script->launch)) &&
        rank->number == 0)
        promise_caught_up(rank->script->launch, since);
    ckpt_run_agree(rank->run, CKPT_OK);
}

static void ask_what_is_mirrored(const struct rank *rank)
{
    for (size_t i = 0; rank->mirror && i < facts.versions.count; i++) {
        const struct version *version = &facts.versions.items[i];
        unsigned is_mirrored = 0;
        ckpt_run_is_mirrored(&is_mirrored, rank->run, uid_hex(version->id).text);
        if (is_mirrored && !process_self()->dead)
            promise_mirrored(version);
    }
}

/* Returns the operation if its outcome is left to the close. */
static ckpt_op *take_turn(const struct rank *rank, struct turn *turn, bool waits)
{
    ckpt_op *op = NULL;
    int rc = submit(&op, rank, turn);
    if (one_in(2))
        actor_idle(100);
    if (rc == CKPT_OK && turn->scores_before_wait)
        score(rank, turn);
    if (rc == CKPT_OK && turn->asks_if_due)
        ckpt_run_due(&(unsigned){0}, rank->run, turn->save->step);
    if (rc == CKPT_OK && !waits)
        return op;
    take_answer(rank, turn, op, rc == CKPT_OK ? ckpt_run_wait(rank->run, CKPT_FOREVER) : rc);
    ckpt_op_close(op);
    if (one_in(2))
        actor_idle(100);
    if (!turn->scores_before_wait && turn->save->acknowledged)
        score(rank, turn);
    if (turn->awaits_mirror)
        await_mirror(rank);
    ask_what_is_mirrored(rank);
    return NULL;
}

static void close_run(struct rank *rank, struct turn *pending, ckpt_op *op)
{
    struct launch *launch = rank->script->launch;
    int64_t since = world_now();
    if (process_self()->dead)
        comm_leave(&rank->script->network, rank->number);
    int rc = ckpt_run_close(rank->run);
    unsigned of_save = op ? step_refusals(pending->save) | (store_is_troubled() ? CANCELED : 0) : 0;
    bool closes = job_succeeds(rank, "close run", rc, mirror_refusals(launch) | of_save);
    if (op)
        take_answer(rank, pending, op, ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    if (closes && rank->number == 0 && launch->has_mirror)
        promise_caught_up(launch, since);
}

static void train(struct rank *rank)
{
    struct script *script = rank->script;
    ckpt_op *op = NULL;
    struct turn *turn = NULL;
    const struct version *resumed = script->launch->resumed;
    if (script->outage > 0) {
        process_self()->mirror_lost_at = world_now();
        process_self()->mirror_back_at = world_now() + script->outage;
    }
    for (size_t i = 0; i < script->turn_count && !process_self()->dead; i++) {
        const struct attempt *before = turn ? turn->save : resumed ? resumed->save : NULL;
        turn = &script->turns[i];
        if (!turn->save)
            draw_turn(turn, script, before);
        op = take_turn(rank, turn, i + 1 < script->turn_count || !script->leaves_wait_to_close);
    }
    close_run(rank, turn, op);
}

static void *act_as_rank(void *arg)
{
    struct script *script = arg;
    struct launch *launch = script->launch;
    struct rank rank = {.script = script};
    while (script->processes[rank.number] != process_self())
        rank.number++;
    world_wait(NULL, script->starts_at);
    launch->began_at = (int64_t)min_u64(launch->began_at, world_now());
    if (open_run(&rank) && resume(&rank))
        train(&rank);
    else if (rank.run)
        close_run(&rank, NULL, NULL);
    comm_leave(&script->network, rank.number);
    ckpt_store_close(rank.disk);
    ckpt_store_close(rank.mirror);
    if (++script->left == launch->job.world_size) {
        network_free(&script->network);
        launch->ended_at = world_now();
    }
    return NULL;
}

/* ---- Starting, and what befalls a job ---- */

/* Some moment of a job's life, if nothing holds it up. */
static int64_t any_moment(const struct script *script)
{
    uint64_t calls = 30 + 60 * script->turn_count;
    return script->starts_at +
           (int64_t)random_below(calls * (uint64_t)(store_weather()->latency / 2 + MS));
}

static void *act_as_killer(void *arg)
{
    struct script *script = arg;
    uint32_t world_size = script->launch->job.world_size;
    world_wait(NULL, any_moment(script));
    store_note_trouble("a job is killed");
    uint64_t only = one_in(3) ? random_below(world_size) : world_size;
    for (uint32_t rank = 0; rank < world_size; rank++)
        script->processes[rank]->dead |= only == world_size || only == rank;
    return NULL;
}

static void cut_off_from_mirror(const struct script *script)
{
    int64_t lost_at = any_moment(script);
    int64_t back_at = one_in(2) ? NEVER : lost_at + (int64_t)random_below(3 * TIMEOUT_MS * MS);
    bool all = !one_in(3);
    for (uint32_t rank = 0; rank < script->launch->job.world_size; rank++) {
        script->processes[rank]->mirror_lost_at = all || one_in(2) ? lost_at : NEVER;
        script->processes[rank]->mirror_back_at = back_at;
    }
}

static struct script *start_ranks(struct launch *launch, int64_t delay)
{
    static struct script scripts[MOST_LAUNCHES];
    struct script *script = &scripts[launch - facts.launches.items];
    *script = (struct script){.launch = launch, .starts_at = world_now() + delay};
    bool has_catalog = one_in(32);
    for (uint32_t rank = 0; rank < launch->job.world_size; rank++) {
        struct process *process = script->processes[rank] = actor_start("job", act_as_rank, script);
        process->job = &launch->job;
        process->has_catalog = has_catalog;
        world_trace("starts", process->name, launch->disk_of[rank]);
    }
    return script;
}

void training_start(struct launch *launch, int64_t delay)
{
    struct script *script = start_ranks(launch, delay);
    script->turn_count = one_in(12) ? 0 : 1 + random_below(MOST_SAVES);
    script->leaves_wait_to_close = one_in(3);
    if (one_in(3))
        actor_start("killer", act_as_killer, script);
    if (launch->has_mirror && one_in(6))
        cut_off_from_mirror(script);
    else if (launch->has_mirror && one_in(5))
        script->outage = (int64_t)random_below((2 * TIMEOUT_MS * MS) >> random_below(4));
}

void training_start_last(struct launch *launch)
{
    struct script *script = start_ranks(launch, 0);
    script->is_last = true;
    script->turn_count = 1 + (size_t)facts.rules.last;
}

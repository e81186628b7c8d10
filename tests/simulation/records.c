/* Takes each record to its rule, and has the rules for edits and for damage. */
#include "tests/simulation/harm.h"
#include "tests/simulation/model_state.h"
#include "tests/simulation/tally.h"

#include <inttypes.h>

void carry_out(struct request *asked, int run)
{
    require(asked && asked->target.run == run, "nobody asked for this record");
    require(!asked->applied_at, "a change was made twice");
    require(!asked->refused, "a change was made after it was reported as failed");
    asked->applied_at = model.last;
}

void set_policy(struct moment *now, struct keeping asked, const struct record *change)
{
    require(keeping_equal(keeping_of(change->rules), asked), "a policy was stored wrongly");
    now->rules[run_number(change->run)] = asked;
}

static void see_update(struct moment *now, const struct record *change, int run,
                       struct request *asked)
{
    if (change->metrics.count > 0)
        asked = request_with(change->metrics.items, change->metrics.count);
    int number = number_of(change->ids[0]);
    carry_out(asked, run);
    bool is_right = asked->kind == ASK_METRIC
                        ? number == asked->target.value
                        : asked->kind != ASK_SAVE && number == model_resolve(now, asked->target);
    require(is_right && (asked->kind != ASK_UNTAG || now->tagged[run][asked->tag] == number),
            "the wrong checkpoint was changed");
    if (asked->kind == ASK_METRIC)
        now->loss[number] = asked->loss;
    if (asked->tag >= 0)
        now->tagged[run][asked->tag] = asked->kind == ASK_UNTAG ? NONE : number;
}

static void see_remove(struct moment *now, const struct record *change, int run,
                       struct request *asked)
{
    carry_out(asked, run);
    if (asked->kind == ASK_PRUNE) {
        apply_policy(now, run);
    } else if (asked->kind == ASK_REMOVE) {
        int number = uid_is_set(asked->checkpoint) ? model_find(asked->checkpoint)
                                                   : model_resolve(now, asked->target);
        if (now->live[number] && !is_base(now, number) && (asked->force || !is_tagged(now, number)))
            remove_checkpoint(now, number);
    }
    check_removals(change);
}

static void see_damage(struct moment *now, const struct record *change)
{
    for (size_t i = 0; i < change->damaged_count; i++)
        require(harm_was_done_to(change->damaged[i].pack), "damage was found in a sound pack");
    tally(LOSS_FOUND, !change->run || !*change->run);
    for (size_t i = 0; i < change->id_count; i++) {
        int number = number_of(change->ids[i]);
        struct checkpoint_summary *marked = &model.checkpoints[number];
        require(harm_touches(marked->stored, 0), "a sound checkpoint was marked for damage");
        marked->first_marked = marked->marked_at ? marked->first_marked : world_now();
        marked->marked_at = model.last;
        now->damaged[number] = true;
        tally(MARK, true);
    }
}

static void see_clear(struct moment *now, const struct record *change)
{
    for (size_t i = 0; i < change->id_count; i++) {
        int number = number_of(change->ids[i]);
        const struct checkpoint_summary *cleared = &model.checkpoints[number];
        require(!harm_breaks(cleared->stored, cleared->first_marked),
                "a mark was cleared, and the bytes are not back");
        now->damaged[number] = false;
        tally(MARK_CLEARS, true);
    }
}

void model_see_record(const struct record *change, const struct process *sender,
                      struct request *asked)
{
    require(change->number == model.last + 1,
            "record %" PRIu64 " was written after record %" PRIu64, change->number, model.last);
    struct moment *now = model_advance();
    int run = run_number(change->run);
    if (change->kind == RECORD_BEGIN) {
        see_begin(now, change, sender->job);
    } else if (change->kind == RECORD_COMMIT) {
        see_commit(now, change, sender->job);
    } else if (change->kind == RECORD_HOLD) {
        see_hold(change);
    } else if (change->kind == RECORD_ABORT) {
        see_abort(change, sender->job, asked);
    } else if (change->kind == RECORD_UPDATE) {
        see_update(now, change, run, asked);
    } else if (change->kind == RECORD_REMOVE) {
        see_remove(now, change, run, asked);
    } else if (change->kind == RECORD_DAMAGE) {
        see_damage(now, change);
    } else if (change->kind == RECORD_CLEAR) {
        see_clear(now, change);
    } else if (change->kind == RECORD_POLICY && sender->job) { /* its save has been adopted */
        see_job_policy(now, change, sender->job);
    } else if (change->kind == RECORD_POLICY) {
        carry_out(asked, run);
        set_policy(now, asked->rules, change);
        tally(POLICY_CHANGED, model.runs[run].last_to_set_policy);
    } else {
        require(change->kind == RECORD_SWEEP, "a record of kind %d was written", change->kind);
    }
}

/* Takes each record to its rule, and has the rules for edits and for damage. */
#include "tests/simulation/harm.h"
#include "tests/simulation/model_state.h"
#include "tests/simulation/tally.h"

#include <inttypes.h>

void carry_out(struct request *request, int run)
{
    require(request && request->target.run == run, "nobody asked for this record");
    require(!request->applied_at, "a change was made twice");
    require(!request->refused, "a change was made after it was reported as failed");
    request->applied_at = model.last;
}

void set_policy(struct moment *moment, struct keeping keeping, const struct record *record)
{
    require(keeping_equal(keeping_of(record->policy), keeping), "a policy was stored wrongly");
    moment->rules[run_number(record->run)] = keeping;
}

static void see_update(struct moment *moment, const struct record *record, int run,
                       struct request *request)
{
    if (record->metrics.count > 0)
        request = request_with(record->metrics.items, record->metrics.count);
    int number = number_of(record->ids[0]);
    carry_out(request, run);
    bool is_right =
        request->kind == ASK_METRIC
            ? number == request->target.value
            : request->kind != ASK_SAVE && number == model_resolve(moment, request->target);
    require(is_right && (request->kind != ASK_UNTAG || moment->tagged[run][request->tag] == number),
            "the wrong checkpoint was changed");
    if (request->kind == ASK_METRIC)
        moment->loss[number] = request->loss;
    if (request->tag >= 0)
        moment->tagged[run][request->tag] = request->kind == ASK_UNTAG ? NONE : number;
}

static void see_remove(struct moment *moment, const struct record *record, int run,
                       struct request *request)
{
    carry_out(request, run);
    if (request->kind == ASK_PRUNE) {
        apply_policy(moment, run);
    } else if (request->kind == ASK_REMOVE) {
        int number = uid_is_set(request->checkpoint) ? model_find(request->checkpoint)
                                                     : model_resolve(moment, request->target);
        if (moment->live[number] && !is_base(moment, number) &&
            (request->force || !is_tagged(moment, number)))
            remove_checkpoint(moment, number);
    }
    check_removals(record);
}

static void see_damage(struct moment *moment, const struct record *record)
{
    for (size_t i = 0; i < record->damaged_count; i++)
        require(harm_was_done_to(record->damaged[i].pack), "damage was found in a sound pack");
    tally(LOSS_FOUND, !record->run || !*record->run);
    for (size_t i = 0; i < record->id_count; i++) {
        int number = number_of(record->ids[i]);
        struct checkpoint_summary *marked = &model.checkpoints[number];
        require(harm_touches(marked->stored, 0), "a sound checkpoint was marked for damage");
        marked->first_marked = marked->marked_at ? marked->first_marked : world_now();
        marked->marked_at = model.last;
        moment->damaged[number] = true;
        tally(MARK, true);
    }
}

static void see_clear(struct moment *moment, const struct record *record)
{
    for (size_t i = 0; i < record->id_count; i++) {
        int number = number_of(record->ids[i]);
        const struct checkpoint_summary *cleared = &model.checkpoints[number];
        require(!harm_breaks(cleared->stored, cleared->first_marked),
                "a mark was cleared, and the bytes are not back");
        moment->damaged[number] = false;
        tally(MARK_CLEARS, true);
    }
}

void model_see_record(const struct record *record, const struct process *sender,
                      struct request *request)
{
    require(record->number == model.last + 1,
            "record %" PRIu64 " was written after record %" PRIu64, record->number, model.last);
    struct moment *moment = model_advance();
    int run = run_number(record->run);
    if (record->kind == RECORD_BEGIN) {
        see_begin(moment, record, sender->job);
    } else if (record->kind == RECORD_COMMIT) {
        see_commit(moment, record, sender->job);
    } else if (record->kind == RECORD_HOLD) {
        see_hold(record);
    } else if (record->kind == RECORD_ABORT) {
        see_abort(record, sender->job, request);
    } else if (record->kind == RECORD_UPDATE) {
        see_update(moment, record, run, request);
    } else if (record->kind == RECORD_REMOVE) {
        see_remove(moment, record, run, request);
    } else if (record->kind == RECORD_DAMAGE) {
        see_damage(moment, record);
    } else if (record->kind == RECORD_CLEAR) {
        see_clear(moment, record);
    } else if (record->kind == RECORD_POLICY && sender->job) { /* its save has been recovered */
        see_job_policy(moment, record, sender->job);
    } else if (record->kind == RECORD_POLICY) {
        carry_out(request, run);
        set_policy(moment, request->rules, record);
        tally(POLICY_CHANGED, model.runs[run].last_to_set_policy);
    } else {
        require(record->kind == RECORD_SWEEP, "a record of kind %d was written", record->kind);
    }
}

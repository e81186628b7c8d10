/* The records in the life of a save, as the model sees them. */
#include "tests/simulation/harm.h"
#include "tests/simulation/model_state.h"
#include "tests/simulation/tally.h"

/* Until it has committed, a job may not know that it has claimed the run, and claim it again. */
void see_begin(const struct moment *moment, const struct record *record, struct job *by)
{
    int run = run_number(record->run);
    require(by && !find_save(record->save), "nobody asked for this save");
    require(model.saves.count < MOST_SAVES, "there are too many saves");
    bool fences = !by->imports && record->generation != 0;
    if (fences && record->generation != model.runs[run].generation) {
        require(!by->has_committed || model.runs[run].holder == by, "a fenced job began a save");
        require(record->generation == ++model.runs[run].generation, "a generation was skipped");
        model.runs[run].holder = by;
    }
    require(!fences || model.runs[run].holder == by, "a fenced job began a save");
    int base = number_of(record->base);
    require(!base || moment->live[base], "a save's base had been removed");
    model.saves.items[model.saves.count++] =
        (struct save_summary){.id = record->save,
                              .run = run,
                              .base = base,
                              .by = by,
                              .claims_late = !by->imports && !fences,
                              .generation = model.runs[run].generation,
                              .began_at = model.last};
}

static struct save_summary *unended(struct uid id)
{
    struct save_summary *summary = find_save(id);
    require(summary && !summary->ended_at, "the save %s was ended while not open",
            uid_hex(id).text);
    return summary;
}

static void require_object(struct object_key key)
{
    require(site_find(HOME, key.text), "a checkpoint was committed without %s", key.text);
}

/* For a commit or a hold. */
static void take_manifest(struct save_summary *save, const struct record *record)
{
    require_object(key_of_root(save->id));
    const struct manifest *stored = save->stored = ledger_of_save(save->id);
    save->repairs =
        stored->request->kind != ASK_SAVE || ledger_of_request(stored->request) != stored;
    require(!save->repairs || harm_was_done(), "a checkpoint was mended, and nothing is damaged");
    require(save->repairs || (stored->world_size == save->by->world_size &&
                              stored->part_count == stored->world_size - save->by->blind_ranks),
            "a manifest lacks a rank");
    for (uint32_t rank = 0; rank < stored->part_count; rank++)
        require_object(key_of_part(save->id, rank));
    for (size_t i = 0; i < stored->chunk_count; i++) {
        struct pack_id pack = stored->chunks[i].start.pack;
        require(packs_find(record->packs, record->pack_count, pack), "a record lacks a pack");
        if (!harm_was_done_to(pack))
            require_object(key_of_pack(pack));
    }
}

/* ---- Saves that do not commit ---- */

static bool outdoes(const struct manifest *later, const struct manifest *earlier)
{
    return later->first == earlier->first || (later->order.step > earlier->order.step &&
                                              later->order.generation >= earlier->order.generation);
}

static bool is_outdone(const struct save_summary *save, const struct manifest *stored)
{
    VEC_EACH (other, &model.saves)
        if (other->run == save->run && other->stored &&
            other->stored->committed_at > save->began_at && outdoes(other->stored, stored))
            return true;
    return false;
}

void see_hold(const struct record *record)
{
    struct save_summary *save = unended(record->save);
    require(!save->held_at, "a save was held twice");
    take_manifest(save, record);
    save->held_at = model.last;
    tally(HOLD, true);
}

static bool is_named(const struct request *request, const struct manifest *held)
{
    return request && request->kind == ASK_REMOVE &&
           (uid_equal(request->checkpoint, held->id) ||
            (request->target.kind == BY_ID &&
             uid_equal(model_checkpoint((int)request->target.value)->id, held->id)) ||
            (request->target.kind == BY_STEP && request->target.value == held->order.step));
}

void see_abort(const struct record *record, const struct job *sender, struct request *request)
{
    struct save_summary *save = unended(record->save);
    const struct manifest *stored = ledger_of_save(save->id);
    if (sender != save->by && save->held_at) {
        require(is_named(request, stored), "a held save was aborted, and nobody asked for that");
        carry_out(request, save->run);
        tally(HOLD_REMOVED, true);
    } else if (sender != save->by) {
        require(save->seen_rootless || (stored && is_outdone(save, stored)),
                "a save with a root was aborted, and not held");
    }
    save->ended_at = save->released_at = model.last;
}

static void end_holds(const struct save_summary *committed, const struct record *record)
{
    size_t expected = 0;
    VEC_EACH (summary, &model.saves) {
        if (summary->held_at && !summary->ended_at && summary->run == committed->run &&
            outdoes(committed->stored, summary->stored)) {
            summary->ended_at = summary->released_at = model.last;
            expected++;
        }
    }
    for (size_t i = 0; i < record->superseded_count; i++)
        require(find_save(record->superseded[i])->released_at == model.last,
                "a commit ended a hold against the rules");
    require(record->superseded_count == expected, "a commit left a lower step held");
    tally(HOLD_ENDS, expected > 0);
}

/* ---- Commits ---- */

void see_job_policy(struct moment *moment, const struct record *record, struct job *by)
{
    int run = run_number(record->run);
    const struct job *before = model.runs[run].last_to_set_policy;
    bool restarts = before && keeping_equal(before->rules, by->rules);
    require(by->sets_policy || !record->sets_policy, "nobody asked for this policy");
    if (record->sets_policy) {
        require(!restarts, "a restart of the same script set its policy again");
        require(by->imports || model.runs[run].holder == by, "a fenced job set its policy");
        set_policy(moment, by->rules, record);
        model.runs[run].last_to_set_policy = by;
    } else if (by->sets_policy && !by->has_committed && !by->found_its_policy) {
        require(restarts, "a job's policy was dropped");
        tally(POLICY_SURVIVES, !keeping_equal(moment->rules[run], by->rules));
    }
    by->has_committed = true;
}

static bool lacks_parts_of(int number, int other)
{
    return !model.checkpoints[number].save->bytes.optimizer &&
           model.checkpoints[other].save->bytes.optimizer;
}

/* A writer chooses the fallback before it commits, so this is exact only if nothing came between.
 */
static void check_fuller(const struct save_summary *save, int number)
{
    const struct checkpoint_summary *added = &model.checkpoints[number];
    require(!added->fuller || lacks_parts_of(number, added->fuller),
            "a fallback has no part that its successor lacks");
    struct ref last = {BY_LATEST, save->run, 0};
    const struct moment *then = model_at(save->began_at);
    int latest = model_resolve(then, last),
        fuller = latest ? model.checkpoints[latest].fuller : NONE;
    bool settled = latest && order_is_after(&added->order, &model.checkpoints[latest].order);
    for (uint64_t at = save->began_at; at < model.last; at++)
        settled &= model_resolve(model_at(at), last) == latest &&
                   model_at(at)->live[fuller] == then->live[fuller];
    int expected = then->live[fuller] ? fuller : latest;
    require(!settled || harm_was_done() ||
                added->fuller == (lacks_parts_of(number, expected) ? expected : NONE),
            "a save with fewer parts has the wrong fallback");
}

static int add_checkpoint(const struct save_summary *save, const struct record *record)
{
    const struct manifest *stored = save->stored;
    int all[MOST_CHECKPOINTS], count = model_list(all, NULL, save->run);
    for (const int *each = all; each < all + count; each++) {
        const struct checkpoint_summary *other = &model.checkpoints[*each];
        if (other->order.generation != save->generation || other->order.step != stored->order.step)
            continue;
        require(other->committed_at > save->began_at ||
                    order_is_after(&stored->order, &other->order),
                "a step names the older of its checkpoints");
        tally(REVISION, !save->by->imports);
    }
    require(stored->order.generation == save->generation, "a checkpoint has the wrong generation");
    int fuller = number_of(record->description.summary.fuller), number = ++model.checkpoint_count;
    require(number < MOST_CHECKPOINTS, "there are too many checkpoints");
    model.checkpoints[number] = (struct checkpoint_summary){.id = stored->id,
                                                            .save = stored->request,
                                                            .order = stored->order,
                                                            .fuller = fuller,
                                                            .committed_at = model.last};
    check_fuller(save, number);
    return number;
}

static void check_recovery(const struct moment *moment, const struct save_summary *save, int known)
{
    int order[MOST_CHECKPOINTS], count = model_list(order, moment, save->run);
    if (known)
        require(moment->live[known] && moment->damaged[known],
                "a sound checkpoint was adopted again");
    else
        require(save->generation == model.runs[save->run].generation &&
                    (count == 0 || order_is_after(&save->stored->order,
                                                  &model.checkpoints[order[count - 1]].order)),
                "a save was adopted that was fenced, or is not the newest");
    require(!harm_breaks(save->stored, 0), "a save was adopted that does not load");
    tally(RECOVERY, true);
}

static void take_labels(struct moment *moment, int number, struct request *request)
{
    carry_out(request, model.checkpoints[number].save->target.run);
    moment->loss[number] = request->loss;
    moment->diverged[number] = request->diverged;
    if (request->tag >= 0)
        moment->tagged[request->target.run][request->tag] = number;
}

static void overwrite(struct moment *moment, const struct save_summary *save, int number)
{
    const struct request *request = save->stored->request;
    int order[MOST_CHECKPOINTS], count = model_list(order, moment, save->run);
    for (const int *each = order; each < order + count; each++) {
        if (*each == number || step_of(*each) != step_of(number))
            continue;
        require(request->force || !save->by->imports, "an import took a step that was in use");
        if (request->force && !is_protected(moment, *each))
            remove_checkpoint(moment, *each);
    }
}

/* Ranks that did not resume may be refused for their tensors, and then must have fenced nobody. */
static void claim_at_commit(struct save_summary *save)
{
    require(save->generation == model.runs[save->run].generation,
            "a job that was outrun committed");
    save->generation = ++model.runs[save->run].generation;
    model.runs[save->run].holder = save->by;
}

/* Only a writer's own commit of a new checkpoint removes anything. */
void see_commit(struct moment *moment, const struct record *record, const struct job *sender)
{
    struct save_summary *save = unended(record->save);
    take_manifest(save, record);
    struct job *by = save->by;
    bool recovered = sender != by;
    int known = model_find(save->stored->id);
    if (save->claims_late && !save->repairs)
        claim_at_commit(save);
    if (recovered)
        check_recovery(moment, save, known);
    else if (save->repairs)
        require(moment->live[known], "a mending brought back what was removed");
    else
        require(by->imports || model.runs[save->run].holder == by, "a fenced job committed");
    require(record->replaces == (known != NONE), "an id was taken twice");

    int number = known ? known : add_checkpoint(save, record);
    struct checkpoint_summary *summary = &model.checkpoints[number];
    if (moment->live[number])
        find_save(summary->stored->save)->released_at = model.last;
    summary->has_lost_manifest = known != NONE;
    summary->stored = save->stored;
    summary->removed_at = 0;
    moment->live[number] = true;
    moment->damaged[number] = false;
    tally(save->repairs ? REPAIRING : REPEAT, known);

    const struct metric_set *metrics = &record->description.summary.metrics;
    if (!save->repairs)
        take_labels(moment, number, request_with(metrics->items, metrics->count));
    if (!save->repairs && !recovered)
        see_job_policy(moment, record, by);
    else
        require(!record->sets_policy, "nobody asked for this policy");
    if (!known && !recovered) {
        overwrite(moment, save, number);
        apply_policy(moment, save->run);
    }
    check_removals(record);
    save->ended_at = model.last;
    if (recovered || !save->repairs)
        end_holds(save, record);
}

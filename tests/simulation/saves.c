/* The records in the life of a save, as the model sees them. */
#include "tests/simulation/harm.h"
#include "tests/simulation/model_state.h"
#include "tests/simulation/tally.h"

/* Until it has committed, a job may not know that it has claimed the run, and claim it again. */
void see_begin(const struct moment *now, const struct record *change, struct job *by)
{
    int run = run_number(change->run);
    require(by && !find_save(change->save), "nobody asked for this save");
    require(model.saves.count < MOST_SAVES, "there are too many saves");
    bool fences = !by->imports && change->generation != 0;
    if (fences && change->generation != model.runs[run].generation) {
        require(!by->has_committed || model.runs[run].holder == by, "a fenced job began a save");
        require(change->generation == ++model.runs[run].generation, "a generation was skipped");
        model.runs[run].holder = by;
    }
    require(!fences || model.runs[run].holder == by, "a fenced job began a save");
    int base = number_of(change->base);
    require(!base || now->live[base], "a save's base had been removed");
    model.saves.items[model.saves.count++] =
        (struct save_summary){.id = change->save,
                              .run = run,
                              .base = base,
                              .by = by,
                              .claims_late = !by->imports && !fences,
                              .generation = model.runs[run].generation,
                              .began_at = model.last};
}

static struct save_summary *unended(struct uid id)
{
    struct save_summary *found = find_save(id);
    require(found && !found->ended_at, "the save %s was ended while not open", uid_hex(id).text);
    return found;
}

static void require_object(struct object_key key)
{
    require(site_find(HOME, key.text), "a checkpoint was committed without %s", key.text);
}

/* For a commit or a hold. */
static void take_manifest(struct save_summary *save, const struct record *change)
{
    require_object(key_of_root(save->id));
    const struct manifest *stored = save->stored = ledger_of_save(save->id);
    save->mends = stored->asked->kind != ASK_SAVE || ledger_of_request(stored->asked) != stored;
    require(!save->mends || harm_was_done(), "a checkpoint was mended, and nothing is damaged");
    require(save->mends || (stored->world_size == save->by->world_size &&
                            stored->part_count == stored->world_size - save->by->blind_ranks),
            "a manifest lacks a rank");
    for (uint32_t rank = 0; rank < stored->part_count; rank++)
        require_object(key_of_part(save->id, rank));
    for (size_t i = 0; i < stored->chunk_count; i++) {
        struct pack_id pack = stored->chunks[i].start.pack;
        require(packs_find(change->packs, change->pack_count, pack), "a record lacks a pack");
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

void see_hold(const struct record *change)
{
    struct save_summary *save = unended(change->save);
    require(!save->held_at, "a save was held twice");
    take_manifest(save, change);
    save->held_at = model.last;
    tally(HOLD, true);
}

static bool is_named(const struct request *asked, const struct manifest *held)
{
    return asked && asked->kind == ASK_REMOVE &&
           (uid_equal(asked->checkpoint, held->id) ||
            (asked->target.kind == BY_ID &&
             uid_equal(model_checkpoint((int)asked->target.value)->id, held->id)) ||
            (asked->target.kind == BY_STEP && asked->target.value == held->order.step));
}

void see_abort(const struct record *change, const struct job *sender, struct request *asked)
{
    struct save_summary *save = unended(change->save);
    const struct manifest *stored = ledger_of_save(save->id);
    if (sender != save->by && save->held_at) {
        require(is_named(asked, stored), "a held save was aborted, and nobody asked for that");
        carry_out(asked, save->run);
        tally(HOLD_REMOVED, true);
    } else if (sender != save->by) {
        require(save->seen_rootless || (stored && is_outdone(save, stored)),
                "a save with a root was aborted, and not held");
    }
    save->ended_at = save->released_at = model.last;
}

static void end_holds(const struct save_summary *committed, const struct record *change)
{
    size_t expected = 0;
    VEC_EACH (each, &model.saves) {
        if (each->held_at && !each->ended_at && each->run == committed->run &&
            outdoes(committed->stored, each->stored)) {
            each->ended_at = each->released_at = model.last;
            expected++;
        }
    }
    for (size_t i = 0; i < change->superseded_count; i++)
        require(find_save(change->superseded[i])->released_at == model.last,
                "a commit ended a hold against the rules");
    require(change->superseded_count == expected, "a commit left a lower step held");
    tally(HOLD_ENDS, expected > 0);
}

/* ---- Commits ---- */

void see_job_policy(struct moment *now, const struct record *change, struct job *by)
{
    int run = run_number(change->run);
    const struct job *before = model.runs[run].last_to_set_policy;
    bool restarts = before && keeping_equal(before->rules, by->rules);
    require(by->sets_policy || !change->sets_policy, "nobody asked for this policy");
    if (change->sets_policy) {
        require(!restarts, "a restart of the same script set its policy again");
        require(by->imports || model.runs[run].holder == by, "a fenced job set its policy");
        set_policy(now, by->rules, change);
        model.runs[run].last_to_set_policy = by;
    } else if (by->sets_policy && !by->has_committed) {
        require(restarts, "a job's policy was dropped");
        tally(POLICY_SURVIVES, !keeping_equal(now->rules[run], by->rules));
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

static int add_checkpoint(const struct save_summary *save, const struct record *change)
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
    int fuller = number_of(change->said.facts.fuller), number = ++model.checkpoint_count;
    require(number < MOST_CHECKPOINTS, "there are too many checkpoints");
    model.checkpoints[number] = (struct checkpoint_summary){.id = stored->id,
                                                            .save = stored->asked,
                                                            .order = stored->order,
                                                            .fuller = fuller,
                                                            .committed_at = model.last};
    check_fuller(save, number);
    return number;
}

static void check_recovery(const struct moment *now, const struct save_summary *save, int known)
{
    int order[MOST_CHECKPOINTS], count = model_list(order, now, save->run);
    if (known)
        require(now->live[known] && now->damaged[known], "a sound checkpoint was adopted again");
    else
        require(save->generation == model.runs[save->run].generation &&
                    (count == 0 || order_is_after(&save->stored->order,
                                                  &model.checkpoints[order[count - 1]].order)),
                "a save was adopted that was fenced, or is not the newest");
    require(!harm_breaks(save->stored, 0), "a save was adopted that does not load");
    tally(RECOVERY, true);
}

static void take_labels(struct moment *now, int number, struct request *asked)
{
    carry_out(asked, model.checkpoints[number].save->target.run);
    now->loss[number] = asked->loss;
    now->diverged[number] = asked->diverged;
    if (asked->tag >= 0)
        now->tagged[asked->target.run][asked->tag] = number;
}

static void overwrite(struct moment *now, const struct save_summary *save, int number)
{
    const struct request *asked = save->stored->asked;
    int order[MOST_CHECKPOINTS], count = model_list(order, now, save->run);
    for (const int *each = order; each < order + count; each++) {
        if (*each == number || step_of(*each) != step_of(number))
            continue;
        require(asked->force || !save->by->imports, "an import took a step that was in use");
        if (asked->force && !is_protected(now, *each))
            remove_checkpoint(now, *each);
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
void see_commit(struct moment *now, const struct record *change, const struct job *sender)
{
    struct save_summary *save = unended(change->save);
    take_manifest(save, change);
    struct job *by = save->by;
    bool adopted = sender != by;
    int known = model_find(save->stored->id);
    if (save->claims_late && !save->mends)
        claim_at_commit(save);
    if (adopted)
        check_recovery(now, save, known);
    else if (save->mends)
        require(now->live[known], "a mending brought back what was removed");
    else
        require(by->imports || model.runs[save->run].holder == by, "a fenced job committed");
    require(change->replaces == (known != NONE), "an id was taken twice");

    int number = known ? known : add_checkpoint(save, change);
    struct checkpoint_summary *facts = &model.checkpoints[number];
    if (now->live[number])
        find_save(facts->stored->save)->released_at = model.last;
    facts->has_lost_manifest = known != NONE;
    facts->stored = save->stored;
    facts->removed_at = 0;
    now->live[number] = true;
    now->damaged[number] = false;
    tally(save->mends ? REPAIRING : REPEAT, known);

    const struct metric_set *metrics = &change->said.facts.metrics;
    if (!save->mends)
        take_labels(now, number, request_with(metrics->items, metrics->count));
    if (!save->mends && !adopted)
        see_job_policy(now, change, by);
    else
        require(!change->sets_policy, "nobody asked for this policy");
    if (!known && !adopted) {
        overwrite(now, save, number);
        apply_policy(now, save->run);
    }
    check_removals(change);
    save->ended_at = model.last;
    if (adopted || !save->mends)
        end_holds(save, change);
}

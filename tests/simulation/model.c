#include "tests/simulation/model.h"

#include "tests/simulation/store.h"

#include <inttypes.h>
#include <string.h>

enum {
    MOST_RECORDS = 512,
    MOST_REQUESTS = 512,
    MOST_SAVES = 128
};

const char *const run_names[RUNS] = {"first", "second"}, *const tag_names[TAGS] = {"good", "keep"};

typedef struct save_facts {
    uid id;
    int run, base;
    job *by;
    uint64_t generation, ended_at;
} save_facts;

static moment history[MOST_RECORDS];

static struct {
    uint64_t last, durable; /* every record up to `durable` is */
    bool synced[MOST_RECORDS + 1];
    request requests[MOST_REQUESTS];
    save_facts saves[MOST_SAVES];
    checkpoint_facts checkpoints[MOST_CHECKPOINTS];
    int request_count, save_count, checkpoint_count;
    struct {
        uint64_t generation;
        const job *holder;
    } runs[RUNS];
} model;

void model_begin(void)
{
    memset(&model, 0, sizeof model);
}

request *request_new(void)
{
    require(model.request_count < MOST_REQUESTS, "there are too many requests");
    int number = model.request_count++;
    model.requests[number] =
        (request){.tag = -1, .loss = (int)random_below(1000) * MOST_REQUESTS + number};
    return &model.requests[number];
}

/* ---- Questions ---- */

uint64_t model_last_record(void)
{
    return model.last;
}

const moment *model_at(uint64_t record_number)
{
    return &history[record_number];
}

int model_checkpoint_count(void)
{
    return model.checkpoint_count;
}

const checkpoint_facts *model_checkpoint(int number)
{
    return &model.checkpoints[number];
}

int model_find(const char *id)
{
    for (int number = 1; number <= model.checkpoint_count; number++)
        if (strcmp(uid_hex(model.checkpoints[number].id).text, id) == 0)
            return number;
    violation("the checkpoint \"%s\" was never committed", id);
}

static int number_of(uid id)
{
    return uid_is_set(id) ? model_find(uid_hex(id).text) : NONE;
}

static int64_t step_of(int number)
{
    return model.checkpoints[number].save->target.value;
}

static bool is_after(int a, int b)
{
    uint64_t x = model.checkpoints[a].generation, y = model.checkpoints[b].generation;
    return x != y ? x > y : step_of(a) > step_of(b);
}

int model_list(int order[MOST_CHECKPOINTS], const moment *then, int run)
{
    int count = 0;
    for (int number = 1; number <= model.checkpoint_count; number++) {
        if (!then->live[number] || model.checkpoints[number].save->target.run != run)
            continue;
        int at = count++;
        for (; at > 0 && is_after(order[at - 1], number); at--)
            order[at] = order[at - 1];
        order[at] = number;
    }
    return count;
}

int model_resolve(const moment *then, ref wanted)
{
    if (wanted.kind == BY_TAG)
        return then->tagged[wanted.run][wanted.value];
    int order[MOST_CHECKPOINTS], count = model_list(order, then, wanted.run), found = NONE;
    for (const int *each = order; each < order + count; each++)
        if (wanted.kind == BY_LATEST || (wanted.kind == BY_ID && *each == wanted.value) ||
            (wanted.kind == BY_STEP && step_of(*each) == wanted.value) ||
            (wanted.kind == BY_BEST && (!found || then->loss[*each] < then->loss[found])))
            found = *each;
    return found;
}

static bool is_durable(uint64_t record_number)
{
    return record_number != 0 && record_number <= model.durable;
}

int model_user_of(const char *key)
{
    save_object name = key_parse_save_object(key);
    for (int number = 1; number <= model.checkpoint_count; number++) {
        const checkpoint_facts *each = &model.checkpoints[number];
        bool uses = (name.kind == SAVE_ROOT || name.kind == SAVE_PART) &&
                    uid_equal(each->id, name.pack.save);
        for (size_t i = 0; name.kind == SAVE_PACK && i < each->pack_count; i++)
            uses |= memcmp(&each->packs[i].id, &name.pack, sizeof name.pack) == 0;
        if (uses && !is_durable(each->removed_at))
            return number;
    }
    return NONE;
}

static bool is_tagged(const moment *then, int number)
{
    bool tagged = false;
    for (int tag = 0; tag < TAGS; tag++)
        tagged |= then->tagged[model.checkpoints[number].save->target.run][tag] == number;
    return tagged;
}

static bool is_base(const moment *then, int number)
{
    bool used = false;
    for (int user = 1; user <= model.checkpoint_count; user++)
        used |= then->live[user] && model.checkpoints[user].save->base == number;
    for (save_facts *each = model.saves; each < model.saves + model.save_count; each++)
        used |= !each->ended_at && each->base == number;
    return used;
}

/* ---- Removals ---- */

static void remove_checkpoint(moment *now, int number)
{
    now->live[number] = false;
    model.checkpoints[number].removed_at = model.last;
    for (int run = 0; run < RUNS; run++)
        for (int tag = 0; tag < TAGS; tag++)
            if (now->tagged[run][tag] == number)
                now->tagged[run][tag] = NONE;
}

/* A base is let go only by the record after the one that removes its last user. */
static bool is_protected(const moment *now, int number)
{
    return is_tagged(now, number) || is_base(now - 1, number);
}

static void apply_policy(moment *now, int run)
{
    keeping rules = now->rules[run];
    if (!rules.last && !rules.lowest && !rules.every)
        return;
    int order[MOST_CHECKPOINTS], count = model_list(order, now, run);
    for (int i = 0; i < count - 1; i++) {
        int better = 0;
        for (int j = 0; j < count; j++)
            better += now->loss[order[j]] < now->loss[order[i]];
        if (count - i > rules.last && better >= rules.lowest && !is_protected(now, order[i]) &&
            !(rules.every && step_of(order[i]) % rules.every == 0))
            remove_checkpoint(now, order[i]);
    }
}

static void check_removals(const record *change)
{
    size_t expected = 0;
    for (int number = 1; number <= model.checkpoint_count; number++)
        expected += model.checkpoints[number].removed_at == model.last;
    for (size_t i = 0; i < change->id_count; i++)
        require(model.checkpoints[number_of(change->ids[i])].removed_at == model.last,
                "step %" PRId64 " was removed against the rules",
                step_of(number_of(change->ids[i])));
    require(change->id_count == expected, "%zu checkpoints were removed, and %zu should have been",
            change->id_count, expected);
}

/* ---- Records ---- */

static save_facts *find_save(uid id)
{
    for (save_facts *each = model.saves; each < model.saves + model.save_count; each++)
        if (uid_equal(each->id, id))
            return each;
    return NULL;
}

static save_facts *open_save_of(uid id)
{
    save_facts *found = find_save(id);
    require(found && !found->ended_at, "the save %s was ended while not open", uid_hex(id).text);
    return found;
}

static request *request_with(metric_set metrics)
{
    require(metrics.count == 1, "a record has %zu metrics", metrics.count);
    return &model.requests[(int)metrics.items[0].value % MOST_REQUESTS];
}

static void carry_out(request *asked, int run, int checkpoint)
{
    require(asked && asked->target.run == run, "nobody asked for this record");
    require(!asked->applied_at, "a change was made twice");
    require(!asked->refused, "a change was made after it was reported as failed");
    asked->applied_at = model.last;
    asked->checkpoint = checkpoint;
}

static keeping keeping_of(policy rules)
{
    keeping found = {0};
    for (size_t i = 0; i < rules.count; i++) {
        const ckpt_rule *rule = &rules.rules[i];
        *(rule->kind == CKPT_KEEP_LAST     ? &found.last
          : rule->kind == CKPT_KEEP_LOWEST ? &found.lowest
                                           : &found.every) = rule->count;
    }
    return found;
}

static void set_policy(moment *now, int run, keeping asked, const record *change)
{
    keeping stored = keeping_of(change->rules);
    require(memcmp(&stored, &asked, sizeof asked) == 0, "a policy was stored wrongly");
    now->rules[run] = asked;
}

/* Until a job has committed, it may not know that it has claimed the run, and may claim it again.
 */
static void see_begin(const moment *now, const record *change, int run, job *by)
{
    require(by && !find_save(change->save), "nobody asked for this save");
    require(model.save_count < MOST_SAVES, "there are too many saves");
    if (!by->imports && change->generation != model.runs[run].generation) {
        require(!by->has_committed || model.runs[run].holder == by, "a fenced job began a save");
        require(change->generation == ++model.runs[run].generation, "a generation was skipped");
        model.runs[run].holder = by;
        for (save_facts *each = model.saves; each < model.saves + model.save_count; each++)
            if (!each->ended_at && each->run == run && !each->by->imports)
                each->ended_at = model.last;
    }
    require(by->imports || model.runs[run].holder == by, "a fenced job began a save");
    int base = number_of(change->base);
    require(!base || now->live[base], "a save's base had been removed");
    model.saves[model.save_count++] =
        (save_facts){change->save, run, base, by, model.runs[run].generation, 0};
}

static void require_object(object_key key)
{
    require(store_has(key.text), "a checkpoint was committed without %s", key.text);
}

static int add_checkpoint(const record *change, const save_facts *save, const request *asked)
{
    int number = ++model.checkpoint_count;
    require(number < MOST_CHECKPOINTS, "there are too many checkpoints");
    checkpoint_facts *added = &model.checkpoints[number];
    *added = (checkpoint_facts){.id = change->save,
                                .save = asked,
                                .generation = save->generation,
                                .committed_at = model.last,
                                .world_size = save->by->world_size,
                                .pack_count = change->pack_count};
    require(change->pack_count <= COUNT_OF(added->packs), "there are too many packs");
    require_object(key_of_root(added->id));
    for (uint32_t rank = 0; rank < added->world_size - save->by->blind_ranks; rank++)
        require_object(key_of_part(added->id, rank));
    for (size_t i = 0; i < change->pack_count; i++) {
        added->packs[i] = change->packs[i];
        require_object(key_of_pack(change->packs[i].id));
    }
    return number;
}

static void see_commit(moment *now, const record *change, int run)
{
    save_facts *save = open_save_of(change->save);
    request *asked = request_with(change->said.facts.metrics);
    job *by = save->by;
    require(by->imports || model.runs[run].holder == by, "a fenced job committed");
    int order[MOST_CHECKPOINTS], count = model_list(order, now, run);
    int number = add_checkpoint(change, save, asked);
    carry_out(asked, run, number);
    now->live[number] = true;
    now->loss[number] = asked->loss;
    if (asked->tag >= 0)
        now->tagged[run][asked->tag] = number;
    require(by->sets_policy || !change->sets_policy, "nobody asked for this policy");
    if (change->sets_policy)
        set_policy(now, run, by->rules, change);
    else if (by->sets_policy && !by->has_committed)
        now->rules[run] = by->rules;
    for (const int *each = order; each < order + count; each++) {
        if (step_of(*each) != step_of(number))
            continue;
        require(asked->force || !by->imports, "an import took a step that was in use");
        if (asked->force && !is_protected(now, *each))
            remove_checkpoint(now, *each);
    }
    apply_policy(now, run);
    check_removals(change);
    save->ended_at = model.last;
    by->has_committed = true;
}

static void see_update(moment *now, const record *change, int run, request *asked)
{
    asked = change->metrics.count > 0 ? request_with(change->metrics) : asked;
    int number = number_of(change->ids[0]);
    carry_out(asked, run, number);
    bool is_right = asked->kind == ASK_METRIC ? number == asked->target.value
                    : asked->kind == ASK_SAVE
                        ? now->live[number] && step_of(number) == asked->target.value
                        : number == model_resolve(now, asked->target);
    require(is_right && (asked->kind != ASK_UNTAG || now->tagged[run][asked->tag] == number),
            "the wrong checkpoint was changed");
    if (asked->kind == ASK_METRIC || asked->kind == ASK_SAVE)
        now->loss[number] = asked->loss;
    if (asked->tag >= 0)
        now->tagged[run][asked->tag] = asked->kind == ASK_UNTAG ? NONE : number;
}

static void see_remove(moment *now, const record *change, int run, request *asked)
{
    carry_out(asked, run, NONE);
    if (asked->kind == ASK_PRUNE) {
        apply_policy(now, run);
    } else if (asked->kind == ASK_REMOVE) {
        int number = model_resolve(now, asked->target);
        if (number && !is_base(now, number) && (asked->force || !is_tagged(now, number)))
            remove_checkpoint(now, number);
    }
    check_removals(change);
}

void model_see_record(const buffer *object, const process *sender, request *asked)
{
    static const char *const kinds[] = {"",       "begin",  "commit", "abort", "update", "policy",
                                        "remove", "damage", "sweep",  "reset", "release"};
    record change;
    require(record_decode(&change, object) == CKPT_OK, "%s", ckpt_error_message());
    world_trace(kinds[change.kind], uid_is_set(change.save) ? uid_hex(change.save).text : "",
                change.id_count);
    require(change.number == model.last + 1, "record %" PRIu64 " was written after record %" PRIu64,
            change.number, model.last);
    require(++model.last < MOST_RECORDS, "there are too many records");
    moment *now = &history[model.last];
    *now = now[-1];
    int run = change.run && strcmp(change.run, run_names[1]) == 0;
    if (change.kind == RECORD_BEGIN) {
        see_begin(now, &change, run, sender->job);
    } else if (change.kind == RECORD_COMMIT) {
        see_commit(now, &change, run);
    } else if (change.kind == RECORD_ABORT) {
        open_save_of(change.save)->ended_at = model.last;
    } else if (change.kind == RECORD_UPDATE) {
        see_update(now, &change, run, asked);
    } else if (change.kind == RECORD_REMOVE) {
        see_remove(now, &change, run, asked);
    } else if (change.kind == RECORD_POLICY) {
        carry_out(asked, run, NONE);
        set_policy(now, run, asked->rules, &change);
    } else {
        require(change.kind == RECORD_SWEEP, "a %s record was written", kinds[change.kind]);
    }
    record_free(&change);
}

/* As on a disk, it covers the earlier records of the same folder. */
void model_see_sync(uint64_t number)
{
    for (uint64_t each = number - number % RECORDS_IN_FOLDER; each <= number; each++)
        model.synced[each] = true;
    while (model.synced[model.durable + 1])
        model.durable++;
}

void model_see_removal(const char *key, const process *sender)
{
    require(!key_record_number(key) && strcmp(key, KEY_MARKER) != 0, "%s was deleted", key);
    require(!model_user_of(key), "%s was deleted, and a checkpoint needs it", key);
    save_object name = key_parse_save_object(key);
    if (name.kind == SAVE_FOREIGN)
        return;
    const save_facts *save = find_save(name.pack.save);
    require(save && (is_durable(save->ended_at) || save->by == sender->job),
            "%s was deleted, and its save may yet commit", key);
}

void model_see_answer(request *asked, int status)
{
    if (status == CKPT_OK) {
        bool may_be_needless = asked->kind == ASK_PRUNE || asked->kind == ASK_POLICY;
        require(asked->applied_at || may_be_needless, "a change was acknowledged and not made");
        require(!asked->applied_at || is_durable(asked->applied_at),
                "a change was acknowledged before it was durable");
    } else if (status != CKPT_EUNKNOWN) {
        require(!asked->applied_at, "a change was made, and reported as failed: %s",
                ckpt_error_message());
        asked->refused = true;
    }
}

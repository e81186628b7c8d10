#include "tests/simulation/model_state.h"

#include <string.h>

struct model_state model;
static struct moment history[MOST_RECORDS];

void model_begin(void)
{
    memset(&model, 0, sizeof model);
}

void model_end(void)
{
    model.ended = true;
}

bool model_follows(enum site where)
{
    return where == HOME && !model.ended;
}

struct moment *model_advance(void)
{
    require(++model.last < MOST_RECORDS, "there are too many records");
    history[model.last] = history[model.last - 1];
    return &history[model.last];
}

uint64_t model_last_record(void)
{
    return model.last;
}

const struct moment *model_at(uint64_t record_number)
{
    return &history[record_number];
}

int model_checkpoint_count(void)
{
    return model.checkpoint_count;
}

const struct checkpoint_summary *model_checkpoint(int number)
{
    return &model.checkpoints[number];
}

int model_find(struct uid id)
{
    for (int number = 1; number <= model.checkpoint_count; number++)
        if (uid_equal(model.checkpoints[number].id, id))
            return number;
    return NONE;
}

int number_of(struct uid id)
{
    int number = model_find(id);
    require(number || !uid_is_set(id), "the checkpoint %s was never committed", uid_hex(id).text);
    return number;
}

int64_t step_of(int number)
{
    return model.checkpoints[number].order.step;
}

struct save_summary *find_save(struct uid id)
{
    VEC_EACH (summary, &model.saves)
        if (uid_equal(summary->id, id))
            return summary;
    return NULL;
}

int model_list(int order[MOST_CHECKPOINTS], const struct moment *then, int run)
{
    int count = 0;
    for (int number = 1; number <= model.checkpoint_count; number++) {
        const struct checkpoint_summary *summary = &model.checkpoints[number];
        if ((then && !then->live[number]) || summary->save->target.run != run)
            continue;
        int at = count++;
        for (; at > 0 && order_is_after(&model.checkpoints[order[at - 1]].order, &summary->order);
             at--)
            order[at] = order[at - 1];
        order[at] = number;
    }
    return count;
}

int model_resolve(const struct moment *then, struct ref wanted)
{
    if (wanted.kind == BY_TAG)
        return then->tagged[wanted.run][wanted.value];
    int order[MOST_CHECKPOINTS], count = model_list(order, then, wanted.run), found = NONE;
    for (const int *each = order; each < order + count; each++) {
        bool is_better = !found || then->loss[*each] < then->loss[found];
        if (wanted.kind == BY_ID ? *each == wanted.value
            : wanted.kind == BY_STEP
                ? step_of(*each) == wanted.value
                : !then->damaged[*each] && (wanted.kind == BY_LATEST || is_better))
            found = *each;
    }
    return found;
}

bool model_holds(struct uid save)
{
    const struct save_summary *summary = find_save(save);
    return summary && summary->held_at && !summary->ended_at;
}

const struct manifest *model_any_held(void)
{
    VEC_EACH (summary, &model.saves)
        if (model_holds(summary->id))
            return summary->stored;
    return NULL;
}

static bool is_durable(uint64_t record_number)
{
    return record_number != 0 && record_number <= model.durable;
}

static bool is_metadata_of(const char *key, const struct manifest *manifest)
{
    return strncmp(key, KEY_METADATA, strlen(KEY_METADATA)) == 0 && manifest &&
           strcmp(strrchr(key, '/') + 1, uid_hex(manifest->save).text) == 0;
}

/* Metadata outlasts its checkpoint's removal. */
bool model_needs(const char *key)
{
    VEC_EACH (summary, &model.saves)
        if (summary->stored && !is_durable(summary->released_at) &&
            (manifest_needs(summary->stored, key) || is_metadata_of(key, summary->stored)))
            return true;
    for (int number = 1; number <= model.checkpoint_count; number++)
        if (is_metadata_of(key, model.checkpoints[number].stored))
            return true;
    return false;
}

/* As on a disk, it covers the earlier records of the same folder. */
void model_see_sync(uint64_t number)
{
    for (uint64_t each = number - number % RECORDS_IN_FOLDER; each <= number; each++)
        model.synced[each] = true;
    while (model.synced[model.durable + 1])
        model.durable++;
}

void model_see_removal(const char *key, const struct process *sender)
{
    require(!model_needs(key), "%s was deleted, and a checkpoint needs it", key);
    struct save_object name = key_parse_save_object(key);
    if (name.kind == SAVE_FOREIGN)
        return;
    const struct save_summary *save = find_save(name.pack.save);
    require(save && (is_durable(save->ended_at) || save->by == sender->job),
            "%s was deleted, and its save may yet commit", key);
}

void model_see_miss(const char *key)
{
    struct save_object name = key_parse_save_object(key);
    struct save_summary *save = name.kind == SAVE_ROOT ? find_save(name.pack.save) : NULL;
    if (save)
        save->seen_rootless = true;
}

void model_see_answer(struct request *request, int status)
{
    if (status == CKPT_OK) {
        bool may_be_needless = request->kind == ASK_PRUNE || request->kind == ASK_POLICY;
        require(request->applied_at || may_be_needless, "a change was acknowledged and not made");
        require(!request->applied_at || is_durable(request->applied_at),
                "a change was acknowledged before it was durable");
        struct job *job = process_self()->job;
        if (request->kind == ASK_SAVE && job) {
            const struct job *giver = model.runs[request->target.run].last_to_set_policy;
            job->found_its_policy |= giver && keeping_equal(giver->rules, job->rules);
        }
    } else if (status != CKPT_EUNKNOWN) {
        require(!request->applied_at, "a change was made, and reported as failed: %s",
                ckpt_error_message());
        request->refused = true;
    }
}

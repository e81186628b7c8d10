#include "tests/simulation/client.h"

#include "tests/simulation/harm.h"
#include "tests/simulation/share.h"
#include "tests/simulation/store.h"
#include "tests/simulation/tally.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

bool succeeds(const char *call, int status, unsigned refusals)
{
    static const unsigned mishaps =
        1u << CKPT_EIO | 1u << CKPT_ETIMEDOUT | 1u << CKPT_EUNKNOWN | 1u << CKPT_ENOSPACE;
    world_trace(call, status == CKPT_OK ? "ok" : ckpt_error_message(), (uint64_t)status);
    if (process_self()->dead)
        return false;
    require(status == CKPT_OK || (refusals | (store_is_troubled() ? mishaps : 0)) >> status & 1,
            "%s gave \"%s\": %s", call, ckpt_status_name(status), ckpt_error_message());
    return status == CKPT_OK;
}

ckpt_store *client_open(enum site where, unsigned flags)
{
    ckpt_store_options options = {.struct_size = sizeof options,
                                  .flags = flags | (share_has_deltas() ? CKPT_STORE_DELTAS : 0) |
                                           (one_in(8) ? 0 : CKPT_STORE_NO_COMPRESSION),
                                  .threads = 1 + (uint32_t)random_below(2),
                                  .timeout_ms = TIMEOUT_MS};
    process_self()->read_only = flags & CKPT_STORE_READ_ONLY;
    ckpt_store *store;
    succeeds("open", ckpt_store_open(&store, store_addresses[where], &options), 0);
    return store;
}

int client_finish(int status, ckpt_op **op)
{
    TRY(status);
    struct failure result = {0};
    failure_keep(&result, ckpt_op_wait(*op, CKPT_FOREVER));
    ckpt_op_close(*op);
    return failure_raise(&result);
}

/* ---- Choices ---- */

struct address address_of(struct ref wanted)
{
    char step[24];
    snprintf(step, sizeof step, "%" PRId64, wanted.value);
    struct address address;
    snprintf(address.text, sizeof address.text, "%s@%s", run_names[wanted.run],
             wanted.kind == BY_LATEST ? "latest"
             : wanted.kind == BY_BEST ? "best:loss:min"
             : wanted.kind == BY_STEP ? step
             : wanted.kind == BY_TAG  ? tag_names[wanted.value]
                                      : uid_hex(model_checkpoint((int)wanted.value)->id).text);
    return address;
}

struct address address_by_id(const struct manifest *stored)
{
    struct address address;
    snprintf(address.text, sizeof address.text, "%s@%s",
             run_names[stored->first->request->target.run], uid_hex(stored->id).text);
    return address;
}

int any_checkpoint(void)
{
    int count = model_checkpoint_count();
    return count == 0 ? NONE : count - (int)random_below(min_u64((uint64_t)count, 4));
}

struct ref any_ref(int run)
{
    int number = any_checkpoint();
    if (number && one_in(2)) {
        struct ref saved = model_checkpoint(number)->save->target;
        return one_in(2) ? saved : (struct ref){BY_ID, saved.run, number};
    }
    return one_in(2)   ? (struct ref){BY_LATEST, run, 0}
           : one_in(2) ? (struct ref){BY_BEST, run, 0}
                       : (struct ref){BY_TAG, run, (int64_t)random_below(TAGS)};
}

/* ---- Reading ---- */

/* Only a listing tells a reader of new records. */
struct horizon client_horizon(void)
{
    return store_weather()->listing_lag ? (struct horizon){0}
                                        : (struct horizon){model_last_record(), world_now()};
}

/* A handle that cannot append clears a mark for itself alone, and only until the log grows. */
static bool cannot_append(void)
{
    const struct process *process = process_self();
    return process->read_only ||
           (process->job ? process->job->met_full_disk : process->met_full_disk);
}

/* Whether the checkpoint may have seemed damaged to a call. */
static bool is_suspect(int checkpoint, struct horizon since)
{
    const struct checkpoint_summary *summary = model_checkpoint(checkpoint);
    bool suspect = summary->marked_at > since.record ||
                   (summary->marked_at && cannot_append() && model_last_record() > since.record);
    const struct manifest *manifest;
    for (size_t i = 0; (manifest = ledger_at(i)); i++) {
        bool had_it = manifest == summary->stored || summary->stored->committed_at > since.record;
        suspect |=
            had_it && uid_equal(manifest->id, summary->id) && harm_touches(manifest, since.time);
    }
    return suspect;
}

unsigned damage_in_run(int run, struct horizon since)
{
    int all[MOST_CHECKPOINTS];
    for (int i = harm_was_done() ? model_list(all, NULL, run) : 0; i-- > 0;)
        if (is_suspect(all[i], since))
            return DAMAGED;
    return 0;
}

/* A mark counts for nothing, since it clears once the bytes are back. */
static bool may_mean(struct moment then, struct ref wanted, int checkpoint, struct horizon since)
{
    memset(then.damaged, 0, sizeof then.damaged);
    if (model_resolve(&then, wanted) == checkpoint)
        return true;
    for (int number = 1; harm_was_done() && number <= model_checkpoint_count(); number++)
        then.damaged[number] = number != checkpoint && is_suspect(number, since);
    bool falls_back =
        (checkpoint || wanted.kind == BY_BEST) && model_resolve(&then, wanted) == checkpoint;
    tally(FALLS_BACK, falls_back);
    return falls_back;
}

void check_resolved(struct ref wanted, int checkpoint, struct horizon since)
{
    for (uint64_t at = since.record; at <= model_last_record(); at++)
        if (may_mean(*model_at(at), wanted, checkpoint, since))
            return;
    violation("%s gave checkpoint %d, which it did not mean", address_of(wanted).text, checkpoint);
}

/* An open gives up if the checkpoint that it has found is removed under it time after time. */
static void check_not_found(struct ref wanted, struct horizon since)
{
    int first = model_resolve(model_at(since.record), wanted);
    if (!model_checkpoint(first)->has_lost_manifest)
        check_resolved(wanted, NONE, since);
}

/* Loads the share of any rank of any world, and checks what it gets. */
static int load_any_share(ckpt_checkpoint *checkpoint, const struct manifest *first)
{
    struct variants bytes = first->request->bytes;
    uint32_t world_size = 1 + (uint32_t)random_below(3), rank = (uint32_t)random_below(world_size);
    unsigned parts = share_parts_of(bytes) & ~(rank < first->world_size ? 0u : CURSOR);
    require(ckpt_checkpoint_count(checkpoint) == 2 + !!bytes.optimizer + first->world_size,
            "a checkpoint has other entries than it was given");
    struct share loaded;
    share_init(&loaded, parts, rank, world_size);
    int rc = ckpt_checkpoint_load(checkpoint, loaded.pieces, loaded.count);
    if (rc == CKPT_OK && !process_self()->dead)
        share_check(&loaded, bytes);
    share_free(&loaded);
    return rc;
}

/* A reader that cannot put its lease, or whose lease cleanup cannot see, loads without one. */
bool check_opened(ckpt_checkpoint *checkpoint, struct horizon since)
{
    const struct manifest *first = ledger_identify(ckpt_checkpoint_info(checkpoint));
    int rc = load_any_share(checkpoint, first), number = model_find(first->id);
    const struct checkpoint_summary *summary = model_checkpoint(number);
    bool has_lease =
        !process_self()->read_only && !store_is_troubled() && !store_weather()->listing_lag;
    tally(LEASE, has_lease && rc == CKPT_OK && summary->removed_at);
    bool suspect = is_suspect(number, since);
    return succeeds("load", rc,
                    (summary->has_lost_manifest && (!has_lease || suspect) ? NOT_FOUND : 0) |
                        (suspect ? DAMAGED : 0));
}

bool check_load(ckpt_store *store, struct ref wanted)
{
    struct horizon since = client_horizon();
    ckpt_checkpoint *checkpoint;
    int rc = ckpt_checkpoint_open(&checkpoint, store, address_of(wanted).text);
    bool loads =
        succeeds(address_of(wanted).text, rc,
                 NOT_FOUND | (wanted.kind == BY_LATEST ? damage_in_run(wanted.run, since) : 0));
    if (loads) {
        const struct manifest *first = ledger_identify(ckpt_checkpoint_info(checkpoint));
        require(model_find(first->id), "a checkpoint was opened that was never committed");
        check_resolved(wanted, model_find(first->id), since);
        if (one_in(2))
            world_sleep((int64_t)random_below(200 * (uint64_t)store_weather()->latency));
        loads = check_opened(checkpoint, since);
    } else if (rc == CKPT_ENOTFOUND && !process_self()->dead) {
        check_not_found(wanted, since);
    }
    ckpt_checkpoint_close(checkpoint);
    return loads;
}

void check_loads_as(ckpt_store *store, struct address name, const struct manifest *expected)
{
    ckpt_checkpoint *checkpoint;
    if (succeeds(name.text, ckpt_checkpoint_open(&checkpoint, store, name.text), 0)) {
        require(ledger_identify(ckpt_checkpoint_info(checkpoint)) == expected->first,
                "%s gave another checkpoint", name.text);
        succeeds("load", load_any_share(checkpoint, expected->first), 0);
    }
    ckpt_checkpoint_close(checkpoint);
}

static bool has_state(const ckpt_info *info, const struct moment *then, int number)
{
    if (info->state == CKPT_STATE_DAMAGED)
        return then->damaged[number];
    const struct checkpoint_summary *saved = model_checkpoint(number);
    return info->state == CKPT_STATE_LIVE &&
           (!then->damaged[number] ||
            (cannot_append() && !harm_breaks(saved->stored, saved->first_marked)));
}

static bool describes(const ckpt_info *info, const struct moment *then, int number)
{
    const struct checkpoint_summary *saved = model_checkpoint(number);
    size_t tags = 0;
    for (int tag = 0; tag < TAGS; tag++)
        if (then->tagged[saved->save->target.run][tag] == number &&
            (tags == info->tag_count || strcmp(info->tags[tags++], tag_names[tag]) != 0))
            return false;
    return strcmp(info->id, uid_hex(saved->id).text) == 0 && tags == info->tag_count &&
           info->step == saved->save->target.value && info->generation == saved->order.generation &&
           has_state(info, then, number) && info->world_size == saved->stored->world_size &&
           info->metric_count == 2 && info->metrics[0].value == then->loss[number] &&
           !isnan(info->metrics[1].value) == !then->diverged[number];
}

static bool lists(const ckpt_list *list, const struct moment *then, int run)
{
    int order[MOST_CHECKPOINTS], count = model_list(order, then, run);
    bool same = (list ? ckpt_list_count(list) : 0) == (size_t)count;
    for (int i = 0; same && i < count; i++)
        same = describes(ckpt_list_get(list, (size_t)i), then, order[i]);
    return same;
}

bool check_list(ckpt_store *store, int run)
{
    uint64_t at = client_horizon().record;
    ckpt_list *list;
    int rc = ckpt_store_list(&list, store, run_names[run], 0);
    bool answered = succeeds("list", rc == CKPT_ENOTFOUND ? CKPT_OK : rc, 0);
    while (answered && !lists(list, model_at(at), run))
        require(++at <= model_last_record(), "the list of \"%s\" was never true", run_names[run]);
    ckpt_list_free(list);
    return answered;
}

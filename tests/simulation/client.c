#include "tests/simulation/client.h"

#include "tests/simulation/store.h"

#include <inttypes.h>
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

ckpt_store *client_open(unsigned flags)
{
    ckpt_store_options options = {.struct_size = sizeof options,
                                  .flags = flags | (one_in(8) ? 0 : CKPT_STORE_NO_COMPRESSION),
                                  .threads = 1 + (uint32_t)random_below(2),
                                  .timeout_ms = TIMEOUT_MS};
    ckpt_store *store;
    succeeds("open", ckpt_store_open(&store, STORE_ADDRESS, &options), 0);
    return store;
}

int client_finish(ckpt_op *op)
{
    failure result = {0};
    failure_keep(&result, ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    return failure_raise(&result);
}

/* ---- Choices ---- */

address address_of(ref wanted)
{
    char step[24];
    snprintf(step, sizeof step, "%" PRId64, wanted.value);
    address made;
    snprintf(made.text, sizeof made.text, "%s@%s", run_names[wanted.run],
             wanted.kind == BY_LATEST ? "latest"
             : wanted.kind == BY_BEST ? "best:loss:min"
             : wanted.kind == BY_STEP ? step
             : wanted.kind == BY_TAG  ? tag_names[wanted.value]
                                      : uid_hex(model_checkpoint((int)wanted.value)->id).text);
    return made;
}

int any_checkpoint(void)
{
    int count = model_checkpoint_count();
    return count == 0 ? NONE : count - (int)random_below(min_u64((uint64_t)count, 4));
}

ref any_ref(int run)
{
    int number = any_checkpoint();
    if (number && one_in(2)) {
        ref saved = model_checkpoint(number)->save->target;
        return one_in(2) ? saved : (ref){BY_ID, saved.run, number};
    }
    return one_in(2)   ? (ref){BY_LATEST, run, 0}
           : one_in(2) ? (ref){BY_BEST, run, 0}
                       : (ref){BY_TAG, run, (int64_t)random_below(TAGS)};
}

keeping any_policy(void)
{
    keeping chosen = {.last = (int64_t)random_below(3)};
    chosen.lowest = one_in(3);
    chosen.every = one_in(6) ? 3 : 0;
    return chosen;
}

size_t rules_of(ckpt_rule rules[3], keeping wanted)
{
    size_t count = 0;
    if (wanted.last)
        rules[count++] = (ckpt_rule){sizeof *rules, CKPT_KEEP_LAST, wanted.last, NULL, 0};
    if (wanted.lowest)
        rules[count++] = (ckpt_rule){sizeof *rules, CKPT_KEEP_LOWEST, wanted.lowest, "loss", 0};
    if (wanted.every)
        rules[count++] = (ckpt_rule){sizeof *rules, CKPT_KEEP_EVERY, wanted.every, NULL, 0};
    return count;
}

/* ---- Bytes ---- */

static int64_t frozen_count;

void share_choose_size(void)
{
    frozen_count = 32 + (one_in(32) ? CHUNK_BYTES / sizeof(uint32_t) : 0);
}

static size_t frozen_bytes(void)
{
    return (size_t)frozen_count * sizeof(uint32_t);
}

void share_init(share *own, uint32_t rank, uint32_t world_size)
{
    static const int64_t weights = COUNT_OF(own->weights);
    uint32_t *frozen = mem_alloc(frozen_bytes(), 1);
    require(frozen, "out of memory");
    int64_t count = weights / world_size;
    *own = (share){.frozen = frozen,
                   .pieces = {{.struct_size = sizeof(ckpt_piece),
                               .flags = CKPT_PIECE_FLAT,
                               .name = "weights",
                               .dtype = CKPT_F32,
                               .ndim = 1,
                               .shape = &weights,
                               .first = rank * count,
                               .count = count,
                               .data = own->weights},
                              {.struct_size = sizeof(ckpt_piece),
                               .flags = CKPT_PIECE_FROZEN,
                               .name = "frozen",
                               .dtype = CKPT_F32,
                               .ndim = 1,
                               .shape = &frozen_count,
                               .data = frozen},
                              {.struct_size = sizeof(ckpt_piece),
                               .flags = CKPT_PIECE_PER_RANK,
                               .name = "cursor",
                               .kind = CKPT_BLOB,
                               .rank = rank,
                               .size = sizeof own->cursor,
                               .data = own->cursor}}};
}

void share_free(share *own)
{
    explicit_bzero(own->frozen, frozen_bytes());
    mem_free(own->frozen);
    explicit_bzero(own, sizeof *own);
}

/* Its variants differ only in the last chunk. */
void share_fill(share *own, variants bytes)
{
    for (uint32_t i = 0; i < own->pieces[0].count; i++)
        own->weights[i] = 1u << 24 | bytes.weights << 16 | (i + (uint32_t)own->pieces[0].first);
    for (uint32_t i = 0; i < frozen_count; i++)
        own->frozen[i] = 2u << 24 | i;
    own->frozen[frozen_count - 1] |= bytes.frozen << 20;
    for (uint32_t i = 0; i < COUNT_OF(own->cursor); i++)
        own->cursor[i] = 3u << 24 | bytes.cursor << 16 | own->pieces[2].rank << 8 | i;
}

void share_check(const share *loaded, size_t count, int checkpoint)
{
    share saved;
    share_init(&saved, loaded->pieces[2].rank,
               (uint32_t)(COUNT_OF(saved.weights) / (size_t)loaded->pieces[0].count));
    share_fill(&saved, model_checkpoint(checkpoint)->save->bytes);
    require(memcmp(saved.weights, loaded->weights, sizeof saved.weights) == 0 &&
                memcmp(saved.frozen, loaded->frozen, frozen_bytes()) == 0 &&
                (count < 3 || memcmp(saved.cursor, loaded->cursor, sizeof saved.cursor) == 0),
            "a load gave the wrong bytes");
    share_free(&saved);
}

/* ---- Reading ---- */

/* Only a listing tells a reader of new records. */
uint64_t client_horizon(void)
{
    return store_weather()->listing_lag ? 0 : model_last_record();
}

void check_resolved(ref wanted, int checkpoint, uint64_t since)
{
    for (uint64_t at = since; at <= model_last_record(); at++)
        if (model_resolve(model_at(at), wanted) == checkpoint)
            return;
    violation("%s gave checkpoint %d, which it did not mean", address_of(wanted).text, checkpoint);
}

/* An open gives up if the checkpoint that it has found is removed under it time after time. */
static void check_not_found(ref wanted, uint64_t since)
{
    int first = model_resolve(model_at(since), wanted);
    if (!model_checkpoint(first)->removed_at)
        check_resolved(wanted, NONE, since);
}

static bool load_opened(ckpt_checkpoint *opened, int number)
{
    uint32_t world_size = 1 + (uint32_t)random_below(3), rank = (uint32_t)random_below(world_size);
    size_t count = rank < model_checkpoint(number)->world_size ? 3 : 2;
    share loaded;
    share_init(&loaded, rank, world_size);
    int rc = ckpt_checkpoint_load(opened, loaded.pieces, count);
    bool loads = succeeds("load", rc, model_checkpoint(number)->removed_at ? NOT_FOUND : 0);
    if (loads)
        share_check(&loaded, count, number);
    share_free(&loaded);
    return loads;
}

bool check_load(ckpt_store *store, ref wanted)
{
    uint64_t since = client_horizon();
    ckpt_checkpoint *opened;
    int rc = ckpt_checkpoint_open(&opened, store, address_of(wanted).text);
    bool loads = succeeds(address_of(wanted).text, rc, NOT_FOUND);
    if (loads) {
        int number = model_find(ckpt_checkpoint_info(opened)->id);
        check_resolved(wanted, number, since);
        if (one_in(3))
            world_sleep((int64_t)random_below(100 * (uint64_t)store_weather()->latency));
        loads = load_opened(opened, number);
    } else if (rc == CKPT_ENOTFOUND && !process_self()->dead) {
        check_not_found(wanted, since);
    }
    ckpt_checkpoint_close(opened);
    return loads;
}

static bool describes(const ckpt_info *info, const moment *then, int number)
{
    const checkpoint_facts *saved = model_checkpoint(number);
    size_t tags = 0;
    for (int tag = 0; tag < TAGS; tag++)
        if (then->tagged[saved->save->target.run][tag] == number &&
            (tags == info->tag_count || strcmp(info->tags[tags++], tag_names[tag]) != 0))
            return false;
    return strcmp(info->id, uid_hex(saved->id).text) == 0 && tags == info->tag_count &&
           info->step == saved->save->target.value && info->generation == saved->generation &&
           info->state == CKPT_STATE_LIVE && info->world_size == saved->world_size &&
           info->metric_count == 1 && info->metrics[0].value == then->loss[number];
}

static bool lists(const ckpt_list *list, const moment *then, int run)
{
    int order[MOST_CHECKPOINTS], count = model_list(order, then, run);
    bool same = (list ? ckpt_list_count(list) : 0) == (size_t)count;
    for (int i = 0; same && i < count; i++)
        same = describes(ckpt_list_get(list, (size_t)i), then, order[i]);
    return same;
}

bool check_list(ckpt_store *store, int run)
{
    uint64_t at = client_horizon();
    ckpt_list *list;
    int rc = ckpt_store_list(&list, store, run_names[run], 0);
    bool answered = succeeds("list", rc == CKPT_ENOTFOUND ? CKPT_OK : rc, 0);
    while (answered && !lists(list, model_at(at), run))
        require(++at <= model_last_record(), "the list of \"%s\" was never true", run_names[run]);
    ckpt_list_free(list);
    return answered;
}

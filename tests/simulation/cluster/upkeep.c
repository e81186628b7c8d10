#include "tests/simulation/cluster/upkeep.h"

#include "tests/simulation/actors.h"
#include "tests/simulation/client.h"
#include "tests/simulation/cluster/holdings.h"
#include "tests/simulation/share.h"
#include "tests/simulation/store.h"
#include "tests/simulation/tally.h"

#include <stdio.h>
#include <string.h>

void upkeep_start(const char *role, void *(*act)(void *), enum site where)
{
    static enum site sites[SITES];
    sites[where] = where;
    struct process *process = actor_start(role, act, &sites[where]);
    process->has_catalog = false;
    world_trace("starts", process->name, where);
}

static ckpt_store *open_later(const enum site *where)
{
    actor_idle(300);
    return client_open(*where, 0);
}

static unsigned refusals_now(void)
{
    return store_is_troubled() ? 1u << CKPT_EACCESS | CONFLICT : 0;
}

/* By a running job, or by the drain of another job that has no claim either. */
static bool may_be_overtaken(int64_t since)
{
    size_t unclaimed = 0;
    VEC_EACH (launch, &facts.launches) {
        if (launch->began_at != NEVER && launch->ended_at >= since)
            return true;
        unclaimed += launch->has_tried && !launch->granted_at;
    }
    return unclaimed > 1;
}

static bool asks_for_another_drain;

bool upkeep_take_request_to_drain(void)
{
    bool asked = asks_for_another_drain;
    asks_for_another_drain = false;
    return asked;
}

void *upkeep_drain(void *where)
{
    ckpt_store *disk = open_later(where);
    if (!disk)
        return NULL;
    int64_t since = world_now();
    ckpt_op *op;
    int rc = client_finish(ckpt_store_drain(&op, disk, NULL), &op);
    bool is_unlinked = rc == CKPT_EINVAL && strstr(ckpt_error_message(), "has had a mirror");
    succeeds("drain", is_unlinked ? CKPT_OK : rc,
             refusals_now() | (facts_have_two_roots() || may_be_overtaken(since) ? CONFLICT : 0) |
                 (holdings_were_harmed() ? DAMAGED | 1u << CKPT_EIO : 0));
    for (char text[1024]; ckpt_store_next_warning(disk, text, sizeof text);)
        asks_for_another_drain |= strstr(text, "after this one") != NULL;
    ckpt_store_close(disk);
    return NULL;
}

static void collect(ckpt_store *store)
{
    ckpt_op *op;
    int rc = client_finish(ckpt_store_gc(&op, store, NULL), &op);
    succeeds("gc", rc, refusals_now());
}

void *upkeep_collect(void *where)
{
    ckpt_store *store = open_later(where);
    if (store)
        collect(store);
    ckpt_store_close(store);
    return NULL;
}

static struct address address_of_version(const struct version *version)
{
    struct address address;
    snprintf(address.text, sizeof address.text, RUN_NAME "@%s", uid_hex(version->id).text);
    return address;
}

void *upkeep_remove(void *where)
{
    ckpt_store *disk = open_later(where);
    struct version *chosen = NULL;
    VEC_EACH (version, &facts.versions)
        if (version->save->launch->has_mirror && holding_of(*(enum site *)where, version) &&
            (!chosen || !one_in(4)))
            chosen = version;
    if (disk && chosen) {
        chosen->condemned_at = (int64_t)min_u64(chosen->condemned_at, world_now());
        int rc = ckpt_store_remove(disk, address_of_version(chosen).text, CKPT_REMOVE_EVERYWHERE);
        if (succeeds("remove", rc, NOT_FOUND | refusals_now())) {
            chosen->removed_at = (int64_t)min_u64(chosen->removed_at, world_now());
            tally(REMOVED_EVERYWHERE, true);
        }
    }
    ckpt_store_close(disk);
    return NULL;
}

void *upkeep_block(void *where)
{
    actor_idle(300);
    store_refuse(*(enum site *)where, one_in(2) ? CKPT_ENOSPACE : CKPT_EACCESS,
                 one_in(2) ? NEVER : world_now() + (int64_t)random_below(200 * MS));
    return NULL;
}

void *upkeep_lose_pack(void *where)
{
    (void)where;
    actor_idle(one_in(2) ? 1 : 400);
    holdings_lose_pack();
    return NULL;
}

/* ---- The audit ---- */

static void check_loads(ckpt_store *mirror, const struct version *version)
{
    struct address address = address_of_version(version);
    ckpt_checkpoint *checkpoint;
    succeeds(address.text, ckpt_checkpoint_open(&checkpoint, mirror, address.text), 0);
    uint32_t world_size = version->save->launch->job.world_size;
    for (uint32_t rank = 0; rank < world_size; rank++) {
        struct share loaded;
        share_init(&loaded, (rank == 0 ? share_common_parts() : WEIGHTS) | CURSOR, rank,
                   world_size);
        succeeds("load", ckpt_checkpoint_load(checkpoint, loaded.pieces, loaded.count), 0);
        share_check(&loaded, version->save->bytes);
        share_free(&loaded);
    }
    ckpt_checkpoint_close(checkpoint);
}

static bool is_in_held_folder(enum site where, const char *key)
{
    const struct holding *holding;
    for (size_t i = 0; (holding = holdings_at(where, i)); i++)
        if (holding->is_held && uid_equal(holding->save, key_parse_save_object(key).pack.save))
            return true;
    return false;
}

void *upkeep_audit(void *site)
{
    enum site where = *(enum site *)site;
    process_self()->wall_offset = 1000 * HOUR; /* past every lease and every delivery's week */
    ckpt_store *store = client_open(where, 0);
    collect(store);
    for (const struct file *file = site_after(where, ""); file;
         file = site_after(where, file->key.text)) {
        const char *key = file->key.text;
        require(holdings_need(where, key) || is_in_held_folder(where, key) ||
                    key_record_number(key) || key_snapshot_number(key) ||
                    strcmp(key, KEY_MARKER) == 0,
                "cleanup left %s", key);
    }
    const struct holding *holding;
    for (size_t i = 0; where == MIRROR && (holding = holdings_at(where, i)); i++) {
        require(holding->version || holding->is_held, "cleanup left a delivered share");
        if (!holding->is_held && holding->harmed_at == NEVER)
            check_loads(store, holding->version);
    }
    ckpt_store_close(store);
    return NULL;
}

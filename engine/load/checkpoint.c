/* Opening a checkpoint, on one rank or on all together, and listing its entries. */
#include "engine/load/internal.h"

#include "engine/gather/setup.h"
#include "engine/run/settle.h"
#include "engine/store/damage.h"
#include "engine/store/lease.h"
#include "engine/store/lookup.h"

#include <chunkpoint/bindings.h>
#include <string.h>
#include <unistd.h>

int checkpoint_check(const ckpt_checkpoint *checkpoint)
{
    REQUIRE(checkpoint);
    return store_check(checkpoint->store);
}

ckpt_checkpoint *checkpoint_retain(ckpt_checkpoint *checkpoint)
{
    checkpoint->references++;
    return checkpoint;
}

ckpt_store *checkpoint_store(ckpt_checkpoint *checkpoint)
{
    return checkpoint->store;
}

void ckpt_checkpoint_close(ckpt_checkpoint *checkpoint)
{
    if (!checkpoint || checkpoint->store->owner != getpid() || --checkpoint->references > 0)
        return;
    heartbeat_stop(&checkpoint->lease);
    heartbeat_stop(&checkpoint->mirror_lease);
    spread_close(&checkpoint->spread);
    spool_free(checkpoint->spool);
    manifest_reader_close(&checkpoint->manifest);
    writer_set_free(&checkpoint->readers);
    ckpt_list_free(checkpoint->list);
    run_release(checkpoint->run);
    ckpt_store_close(checkpoint->store);
    mem_free(checkpoint);
}

static int report_if_damaged(ckpt_checkpoint *checkpoint, int status)
{
    return status == CKPT_ECORRUPT
               ? damage_report(checkpoint->store, checkpoint->item, NULL, 0, true)
               : status;
}

/* Takes the list, even on failure. The root is read from the store if it is NULL. */
static int open_listed(ckpt_checkpoint **out, ckpt_store *store, ckpt_list *list,
                       const struct buffer *root_bytes, bool leads)
{
    ckpt_checkpoint *checkpoint = mem_alloc(1, sizeof *checkpoint);
    if (!checkpoint) {
        ckpt_list_free(list);
        return CKPT_ENOMEM;
    }
    checkpoint->references = 1;
    checkpoint->store = store_retain(store);
    checkpoint->list = list;
    struct list_item *item = checkpoint->item = list->checkpoints.items;
    int rc = item->info.share_count > 0 ? list_item_fail_share(item) : CKPT_OK;
    if (rc == CKPT_OK && leads)
        rc = lease_take(&checkpoint->lease, store, item);
    if (rc == CKPT_OK)
        rc = root_bytes
                 ? manifest_reader_open_bytes(&checkpoint->manifest, store->storage, item->save,
                                              root_bytes)
                 : report_if_damaged(checkpoint,
                                     manifest_reader_open(&checkpoint->manifest, store->storage,
                                                          item->save, &item->root, NULL));
    if (rc == CKPT_OK && summary_is_share(&checkpoint->manifest.root.description.summary))
        rc = fail(CKPT_ECORRUPT, "the root of %s is only a share's", list_item_label(item).text);
    if (rc != CKPT_OK) {
        ckpt_checkpoint_close(checkpoint);
        return rc;
    }
    item->description.metadata = checkpoint->manifest.root.description.metadata;
    item->info.metadata = *item->description.metadata ? item->description.metadata : NULL;
    *out = checkpoint;
    return CKPT_OK;
}

static int open_address(ckpt_checkpoint **checkpoint, ckpt_store *store, const char *address,
                        const char *attachment)
{
    TRY(store_check(store));
    REQUIRE(address);
    /* Retention may remove the checkpoint between resolving and reading, and "latest" has moved on.
     */
    int rc = CKPT_ENOTFOUND;
    for (int attempt = 0; rc == CKPT_ENOTFOUND && attempt < 4; attempt++) {
        ckpt_list *list;
        TRY(list_resolve(&list, store, address, attachment, 0));
        rc = open_listed(checkpoint, store, list, NULL, true);
    }
    return rc;
}

int ckpt_checkpoint_open(ckpt_checkpoint **checkpoint, ckpt_store *store, const char *address)
{
    REQUIRE(checkpoint);
    *checkpoint = NULL;
    return open_address(checkpoint, store, address, NULL);
}

int ckpt_checkpoint_open_attachment(ckpt_checkpoint **checkpoint, ckpt_store *store,
                                    const char *address, const char *name)
{
    REQUIRE(checkpoint);
    *checkpoint = NULL;
    REQUIRE(name);
    return open_address(checkpoint, store, address, name);
}

static int open_from_store(ckpt_checkpoint **out, ckpt_store *store, const struct buffer *chosen,
                           const struct buffer *root_bytes, bool leads)
{
    if (!store)
        return fail(CKPT_EINVAL, "the checkpoint is in the mirror, which this rank was not given");
    ckpt_list *list;
    TRY(list_decode(&list, chosen));
    return open_listed(out, store, list, root_bytes, leads);
}

static bool can_see(const ckpt_run *run, const ckpt_store *store, struct uid save)
{
    uint64_t size;
    return store && !(store == run->store && run_is_blind(run)) &&
           storage_stat(store->storage, key_of_root(save).text, &size, NULL) == CKPT_OK;
}

/* Rank 0 reads the root for all, since the others may not be able to. */
static int open_from_leader(ckpt_checkpoint **out, ckpt_run *run, ckpt_store *store,
                            const struct buffer *chosen)
{
    bool leads = group_leads(&run->group);
    struct buffer root_bytes = {0};
    int rc = leads ? open_from_store(out, store, chosen, NULL, true) : CKPT_OK;
    if (*out)
        rc = root_encode(&root_bytes, &(*out)->manifest.root);
    int told = group_broadcast(&run->group, rc, &root_bytes);
    if (told == CKPT_OK && !leads)
        rc = open_from_store(out, store ? store : run->store, chosen, &root_bytes, false);
    buffer_free(&root_bytes);
    TRY(told);
    struct writer_set unused = {0};
    if (!*out)
        return gather_choose_writers(&unused, &run->group, run->options.writers, false, rc);
    (*out)->is_unreachable = !leads && !can_see(run, store, (*out)->item->save);
    return gather_choose_writers(&(*out)->readers, &run->group, run->options.writers,
                                 !(*out)->is_unreachable, CKPT_OK);
}

static int take_leases(ckpt_checkpoint *checkpoint, const ckpt_run *run)
{
    const struct spread *spread = &checkpoint->spread;
    const struct list_item *own = spread->own->checkpoints.items;
    if (own && !own->is_held && run_leads_store(run))
        TRY(lease_take(&checkpoint->lease, run->store, own));
    return ckpt_list_count(spread->mirrored) > 0
               ? lease_take(&checkpoint->mirror_lease, run->mirror_store,
                            spread->mirrored->checkpoints.items)
               : CKPT_OK;
}

/* Takes the list and the spread, even on failure. */
static int open_spread(ckpt_checkpoint **out, ckpt_run *run, ckpt_list *list, struct spread *spread)
{
    struct list_item *item = list->checkpoints.items;
    item->save = item->description.summary.id;
    item->info.share = item->info.share_count = 0;
    int rc = open_listed(out, run->store, list, &spread->root, false);
    if (rc != CKPT_OK) {
        spread_close(spread);
        return rc;
    }
    (*out)->spread = *spread;
    return take_leases(*out, run);
}

/* Wherever rank 0 found it, the disks may have some of it. Once that has failed, the mirror's copy
 * is read alone. */
static int open_on_nodes(ckpt_checkpoint **out, ckpt_run *run, ckpt_store *store,
                         const struct buffer *chosen)
{
    struct group *group = &run->group;
    ckpt_list *list = NULL;
    struct spread spread = {0};
    int rc = group_agree(group, list_decode(&list, chosen));
    const struct description *description = list ? &list->checkpoints.items->description : NULL;
    if (rc == CKPT_OK && description &&
        !(store == run->mirror_store &&
          uid_equal(description->summary.id, run->nodes.distrusted))) {
        rc = spread_open(&spread, &run->nodes, description->run, description->summary.id,
                         group->comm.exchange != NULL);
        if (rc != CKPT_OK || spread.places)
            run->nodes.last_spread = description->summary.id;
    }
    if (rc == CKPT_OK && list && spread.places)
        return group_agree(group, open_spread(out, run, list, &spread));
    if (rc == CKPT_OK && list && store != run->mirror_store)
        rc = fail(CKPT_ECORRUPT, "%s is damaged on this job's disks, or has gone from them",
                  list_item_label(list->checkpoints.items).text);
    spread_close(&spread);
    ckpt_list_free(list);
    TRY(rc);
    return group_agree(group, open_from_store(out, store, chosen, NULL, group_leads(group)));
}

bool checkpoint_is_relayed(const ckpt_checkpoint *checkpoint)
{
    const ckpt_run *run = checkpoint->run;
    if (!run || run_gathers(run) || !run->group.comm.all_gather || !run->group.comm.exchange)
        return false;
    return checkpoint_is_spread(checkpoint) || checkpoint->store == run->mirror_store ||
           !storage_traits(checkpoint->store->storage)->local_folder;
}

unsigned ckpt_checkpoint_sharing(const ckpt_checkpoint *checkpoint)
{
    if (!checkpoint || !checkpoint_is_relayed(checkpoint))
        return CKPT_SHARING_NONE;
    return checkpoint_is_spread(checkpoint) ? CKPT_SHARING_NEEDED : CKPT_SHARING_HELPS;
}

int checkpoint_open_together(ckpt_checkpoint **out, ckpt_run *run, struct resolution *resolution,
                             int status)
{
    *out = NULL;
    struct buffer bytes = {0};
    if (status == CKPT_OK && resolution->list) {
        list_item_encode(&bytes, resolution_item(resolution));
        buffer_put(&bytes, &resolution->in_mirror, 1);
    }
    resolution_free(resolution);
    int rc = group_broadcast(&run->group, status, &bytes);
    if (rc == CKPT_OK && bytes.size > 0) {
        ckpt_store *store = bytes.data[--bytes.size] ? run->mirror_store : run->store;
        rc = run_has_nodes(run) ? open_on_nodes(out, run, store, &bytes)
             : run_gathers(run)
                 ? open_from_leader(out, run, store, &bytes)
                 : group_agree(&run->group,
                               open_from_store(out, store, &bytes, NULL, group_leads(&run->group)));
    }
    buffer_free(&bytes);
    if (rc != CKPT_OK) {
        ckpt_checkpoint_close(*out);
        *out = NULL;
    } else if (*out) {
        const struct list_item *item = checkpoint_stored_item(*out);
        (*out)->run = run_retain(run);
        if (item)
            chunk_cache_add_source(&run->cache, item->description.run, &item->description.summary,
                                   item->save);
    }
    return rc;
}

int ckpt_run_checkpoint(ckpt_checkpoint **checkpoint, ckpt_run *run, const char *ref)
{
    REQUIRE(checkpoint);
    *checkpoint = NULL;
    TRY(run_check(run));
    struct resolution resolution = {0};
    int rc = run_join(run);
    if (run_has_nodes(run) && (rc = group_agree(&run->group, rc)) == CKPT_OK)
        rc = settle_edits(run);
    if (rc == CKPT_OK && group_leads(&run->group)) {
        char *address = run_address(run, ref);
        rc = address ? resolve_address(&resolution, run, address) : CKPT_ENOMEM;
        mem_free(address);
    }
    return checkpoint_open_together(checkpoint, run, &resolution, rc);
}

int checkpoint_read_parts(ckpt_checkpoint *checkpoint, const bool *wanted,
                          const cancel_flag *cancel)
{
    if (checkpoint_is_spread(checkpoint))
        return fail(CKPT_EINVAL, "%s lies on several nodes' disks: open it in the run's mirror",
                    list_item_label(checkpoint->item).text);
    if (checkpoint->is_unreachable)
        return fail(CKPT_EINVAL,
                    "this rank cannot see the store, so it can load only by a scatter");
    return report_if_damaged(checkpoint,
                             manifest_reader_read_parts(&checkpoint->manifest, wanted, cancel));
}

const ckpt_info *ckpt_checkpoint_info(const ckpt_checkpoint *checkpoint)
{
    return checkpoint ? &checkpoint->item->info : NULL;
}

uint64_t ckpt_checkpoint_read_bytes(const ckpt_checkpoint *checkpoint)
{
    return checkpoint ? checkpoint->read_bytes : 0;
}

size_t ckpt_checkpoint_count(const ckpt_checkpoint *checkpoint)
{
    return checkpoint ? checkpoint->manifest.root.entry_count : 0;
}

const ckpt_entry *ckpt_checkpoint_entry(const ckpt_checkpoint *checkpoint, size_t index)
{
    return index < ckpt_checkpoint_count(checkpoint)
               ? &checkpoint->manifest.root.entries[index].entry
               : NULL;
}

unsigned ckpt_checkpoint_has_nan(const ckpt_checkpoint *checkpoint, size_t index)
{
    return index < ckpt_checkpoint_count(checkpoint) &&
           checkpoint->manifest.root.entries[index].has_nan;
}

const ckpt_entry *ckpt_checkpoint_find(const ckpt_checkpoint *checkpoint, ckpt_kind kind,
                                       const char *name, int32_t rank)
{
    const struct root_entry *entry =
        checkpoint && name ? root_find(&checkpoint->manifest.root, kind, name, rank) : NULL;
    return entry ? &entry->entry : NULL;
}

/* Each node sends rank 0 the root of its share. Rank 0 joins them, fills the gaps from the mirror,
 * and tells every rank the result. */
#include "engine/nodes/spread.h"

#include "engine/mirror/delivery.h"
#include "engine/store/damage.h"
#include "engine/store/lookup.h"
#include "engine/sync/missing_objects.h"

#include <inttypes.h>

struct joining {
    struct spread *spread;
    struct nodes *nodes;
    const char *run;
    struct uid id;
    bool can_relay;

    struct root first; /* whose description the assembly has */
    struct assembly assembly;
    struct part_place *places;
    bool *found; /* by share */
    uint32_t share_count, missing;
    ckpt_list *delivered;
};

/* One that has lost files is left to the mirror, or else to an older checkpoint. */
static int open_own(struct spread *spread, ckpt_store *disk, const char *run, struct uid id)
{
    TRY(list_stored(&spread->own, disk, run, id, NULL));
    const struct list_item *own = spread->own->checkpoints.items;
    if (!own)
        return CKPT_OK;
    bool present;
    struct object_inventory inventory = {0};
    int rc = missing_objects_check(&present, &inventory, disk, own, NULL);
    object_inventory_free(&inventory);
    TRY(rc);
    rc = present ? manifest_reader_open(&spread->share, disk->storage, own->save, &own->root, NULL)
                 : fail(CKPT_ECORRUPT, "some of its files are missing");
    if (rc != CKPT_ECORRUPT)
        return rc;
    damage_report(disk, own, NULL, 0, true);
    return CKPT_OK;
}

static int offer_own(struct buffer *bytes, struct spread *spread, const struct nodes *nodes)
{
    if (nodes->map.place != 0 || !spread->share.parts)
        return CKPT_OK;
    int rc = manifest_reader_read_parts(&spread->share, NULL, NULL);
    if (rc != CKPT_ECORRUPT)
        return rc == CKPT_OK ? root_encode(bytes, &spread->share.root) : rc;
    damage_report(nodes->disk, spread->own->checkpoints.items, NULL, 0, true);
    return CKPT_OK;
}

/* ---- Rank 0 ---- */

static int begin_joining(struct joining *joining, const struct root *root)
{
    struct description description = root->description;
    joining->missing = joining->share_count = (uint32_t)max_u64(description.summary.share.count, 1);
    description.summary.share = (struct node_share){0};
    TRY(assembly_begin(&joining->assembly, joining->id, &description, root->part_count));
    struct arena *arena = &joining->assembly.root.arena;
    joining->places = arena_alloc(arena, root->part_count, sizeof *joining->places);
    joining->found = arena_alloc(arena, joining->share_count, sizeof *joining->found);
    return joining->places && joining->found ? CKPT_OK : CKPT_ENOMEM;
}

/* A node's ranks serve its parts in turn. With no ranks, the share is in the mirror. */
static int add_share(struct joining *joining, const struct root *root, const uint32_t *ranks,
                     uint32_t rank_count)
{
    struct node_share share = root->description.summary.share;
    if (max_u64(share.count, 1) != joining->share_count || joining->found[share.index])
        return CKPT_OK;
    TRY(assembly_add_share(&joining->assembly, root));
    joining->found[share.index] = true;
    joining->missing--;
    for (size_t part = 0, turn = 0; part < root->part_count; part++)
        if (root_has_part(root, part))
            joining->places[part] =
                (struct part_place){root->save, ranks ? ranks[turn++ % rank_count] : RELAY_REMOTE};
    return CKPT_OK;
}

static int add_disk(struct joining *joining, const struct buffer *bytes, uint32_t node)
{
    const struct node_map *map = &joining->nodes->map;
    struct root later = {0}, *root = joining->places ? &later : &joining->first;
    TRY(root_decode(root, bytes));
    int rc = joining->places ? CKPT_OK : begin_joining(joining, root);
    if (rc == CKPT_OK)
        rc = add_share(joining, root, node_ranks(map, node), node_size(map, node));
    root_free(&later);
    return rc;
}

static int look_at_mirror(void *arg, struct state *state)
{
    struct joining *joining = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, joining->run));
    const struct checkpoint_state *whole = run_find_stored(run, joining->id);
    return whole ? list_add(joining->spread->mirrored, run, whole)
                 : deliveries_list(joining->delivered, run, joining->id, UINT64_MAX);
}

/* Every copy of a checkpoint has the same tiles in the same parts. */
static int fill_from_whole(struct joining *joining, const struct root *mirrored)
{
    const struct root *joined = &joining->assembly.root;
    struct root root = *mirrored;
    root.save = joining->id;
    if (root.part_count != joined->part_count)
        return fail(CKPT_ECORRUPT, "its copy in the mirror has other parts");
    for (size_t part = 0; part < root.part_count; part++) {
        if (joined->parts[part].size > 0 && joining->can_relay)
            root.parts[part] = joined->parts[part];
        else
            joining->places[part] = (struct part_place){mirrored->save, RELAY_REMOTE};
    }
    joining->missing = 0;
    return root_encode(&joining->spread->root, &root);
}

static int add_from_mirror(struct joining *joining, const struct list_item *item)
{
    ckpt_store *mirror = joining->nodes->mirror;
    struct manifest_reader manifest;
    int rc = manifest_reader_open(&manifest, mirror->storage, item->save, &item->root, NULL);
    if (rc == CKPT_OK)
        rc = summary_is_share(&manifest.root.description.summary)
                 ? add_share(joining, &manifest.root, NULL, 0)
                 : fill_from_whole(joining, &manifest.root);
    manifest_reader_close(&manifest);
    return rc == CKPT_ECORRUPT ? damage_report(mirror, item, NULL, 0, true) : rc;
}

static int consult_mirror(struct joining *joining)
{
    TRY(list_new(&joining->spread->mirrored));
    TRY(list_new(&joining->delivered));
    TRY(log_look(&joining->nodes->mirror->log, look_at_mirror, joining, NULL));
    VEC_EACH (item, &joining->spread->mirrored->checkpoints)
        TRY(add_from_mirror(joining, item));
    VEC_EACH (item, &joining->delivered->checkpoints)
        TRY(joining->missing > 0 ? add_from_mirror(joining, item) : CKPT_OK);
    return CKPT_OK;
}

static int fail_missing(const struct joining *joining)
{
    uint32_t index = 0;
    while (joining->found[index])
        index++;
    return fail(CKPT_ECORRUPT,
                "share %" PRIu32 " of %" PRIu32 " of %s@%" PRId64
                " is damaged, or is on none of this job's disks%s",
                index + 1, joining->share_count, joining->run,
                joining->first.description.summary.step,
                joining->nodes->mirror ? " and not in the mirror" : "");
}

/* The result is the places, and then the root. It is empty if no disk has a share. */
static int join(struct buffer *result, struct joining *joining, const struct buffer *by_rank)
{
    const struct nodes *nodes = joining->nodes;
    for (uint32_t node = 0; node < nodes->map.count; node++) {
        const struct buffer *bytes = &by_rank[*node_ranks(&nodes->map, node)];
        TRY(buffer_status(bytes));
        TRY(bytes->size > 0 ? add_disk(joining, bytes, node) : CKPT_OK);
    }
    if (!joining->places)
        return CKPT_OK;
    if (nodes->mirror && (joining->missing > 0 || !joining->can_relay))
        TRY(consult_mirror(joining));
    if (joining->missing > 0)
        return fail_missing(joining);
    struct buffer *root = &joining->spread->root;
    if (root->size == 0) {
        int rc = assembly_finish(&joining->assembly);
        TRY(rc == CKPT_EINVAL ? CKPT_ECORRUPT : rc);
        TRY(root_encode(root, &joining->assembly.root));
    }
    size_t part_count = joining->assembly.root.part_count;
    buffer_put_varint(result, part_count);
    buffer_put(result, joining->places, part_count * sizeof *joining->places);
    buffer_put(result, root->data, root->size);
    return CKPT_OK;
}

/* ---- Together ---- */

static int take_result(struct spread *spread, const struct buffer *result)
{
    struct cursor in = cursor_over(result->data, result->size);
    size_t part_count = cursor_varint(&in, CKPT_MAX_RANKS);
    if (!(spread->places = mem_alloc(part_count, sizeof *spread->places)))
        return CKPT_ENOMEM;
    cursor_get(&in, spread->places, part_count * sizeof *spread->places);
    spread->root.size = 0;
    buffer_put(&spread->root, in.at, in.left);
    return buffer_status(&spread->root);
}

int spread_open(struct spread *out, struct nodes *nodes, const char *run, struct uid id,
                bool can_relay)
{
    struct group *group = nodes->group;
    struct joining joining = {
        .spread = out, .nodes = nodes, .run = run, .id = id, .can_relay = can_relay};
    struct buffer bytes = {0}, *by_rank;
    int rc = open_own(out, nodes->disk, run, id);
    rc = node_blame(nodes->disk, rc == CKPT_OK ? offer_own(&bytes, out, nodes) : rc);
    rc = group_gather(&by_rank, group, rc, &bytes);
    bytes.size = 0;
    if (rc == CKPT_OK)
        rc = group_broadcast(group, by_rank ? join(&bytes, &joining, by_rank) : CKPT_OK, &bytes);
    if (rc == CKPT_OK && bytes.size > 0)
        rc = group_agree(group, take_result(out, &bytes));
    group_free_gathered(by_rank, group);
    buffer_free(&bytes);
    assembly_free(&joining.assembly);
    root_free(&joining.first);
    ckpt_list_free(joining.delivered);
    return rc;
}

void spread_close(struct spread *spread)
{
    mem_free(spread->places);
    buffer_free(&spread->root);
    ckpt_list_free(spread->own);
    ckpt_list_free(spread->mirrored);
    manifest_reader_close(&spread->share);
    *spread = (struct spread){0};
}

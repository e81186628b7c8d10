/* Verifying checkpoints and the log, and recording the damage that is found. */
#include "engine/repair/verify.h"

#include "base/table.h"
#include "engine/chunk/pack.h"
#include "engine/pipeline/chains.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/damage.h"
#include "engine/store/lookup.h"
#include "engine/store/uncommitted.h"

#include <inttypes.h>
#include <string.h>

struct finding {
    const char *entry; /* or NULL */
    struct object_key object;
    const char *problem;
};

/* The checking of one checkpoint. */
struct inspection {
    struct verifier *verifier;
    struct manifest_reader manifest;
    pthread_mutex_t lock; /* of the verifier's maps, while the reader runs */
    struct fetch_list wanted;
    VEC(struct location) locations;
    VEC(struct finding) findings;
    bool unloadable;
};

static int note_problem(struct map *problems, const void *key, size_t key_size)
{
    const char *problem = arena_strdup(&problems->arena, ckpt_error_message());
    return problem ? map_put(problems, key, key_size, problem) : CKPT_ENOMEM;
}

static int want_if_new(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    (void)piece;
    struct inspection *inspection = arg;
    struct location location = chunk_location(chunk);
    if (map_get(&inspection->verifier->chunks, &location, sizeof location))
        return CKPT_OK;
    inspection->verifier->meter->total_bytes += chunk->raw_size;
    TRY(map_mark(&inspection->verifier->chunks, &location, sizeof location));
    return VEC_PUSH(&inspection->wanted, (struct fetch){.chunk = chunk});
}

static int count_good(void *arg, const struct fetch *fetch, const uint8_t *stored,
                      const uint8_t *raw)
{
    (void)stored;
    (void)raw;
    ((struct inspection *)arg)->verifier->meter->done_bytes += fetch->chunk->raw_size;
    return CKPT_OK;
}

static int note_bad_at(void *arg, const struct fetch *fetch, struct location location)
{
    (void)fetch;
    struct inspection *inspection = arg;
    pthread_mutex_lock(&inspection->lock);
    int rc = note_problem(&inspection->verifier->chunks, &location, sizeof location);
    pthread_mutex_unlock(&inspection->lock);
    return rc;
}

static int note_bad(void *arg, const struct fetch *fetch, struct location barred)
{
    (void)barred; /* check_pack finds a missing pack too */
    int rc = note_bad_at(arg, fetch, chunk_location(fetch->chunk));
    return rc == CKPT_OK ? count_good(arg, fetch, NULL, NULL) : rc;
}

static int want_chain_if_new(void *arg, const struct stored_piece *piece, const struct chunk *chunk,
                             uint64_t local)
{
    (void)piece, (void)local;
    struct inspection *inspection = arg;
    struct map *seen = &inspection->verifier->chunks;
    if (!chunk->chain)
        return CKPT_OK;
    struct {
        struct location last;
        struct checksum result;
    } key = {chunk_location(chunk_link(chunk, chunk->chain->count - 1)), chunk->check};
    if (map_get(seen, &key, sizeof key))
        return CKPT_OK;
    TRY(map_mark(seen, &key, sizeof key));
    return VEC_PUSH(&inspection->wanted, (struct fetch){.chunk = chunk});
}

/* Each link has been checked by itself. This shows that together they give their chunk. */
static int check_chains(struct inspection *inspection, struct read_request check)
{
    check.check_sha256 = false;
    check.take = NULL;
    check.damaged = note_bad_at;
    inspection->wanted.count = 0;
    TRY(manifest_reader_each_row(&inspection->manifest, want_chain_if_new, inspection));
    return chains_read(&check, &inspection->wanted);
}

/* Gives "" for a pack whose size and index are right. */
static int pack_problem(const char **problem, struct verifier *verifier, struct pack_ref pack)
{
    if (!map_get(&verifier->packs, &pack.id, sizeof pack.id)) {
        int rc = pack_check_index(verifier->store->storage, pack, &verifier->meter->cancel);
        TRY(rc == CKPT_ECORRUPT ? note_problem(&verifier->packs, &pack.id, sizeof pack.id)
            : rc == CKPT_OK     ? map_mark(&verifier->packs, &pack.id, sizeof pack.id)
                                : rc);
    }
    *problem = map_get(&verifier->packs, &pack.id, sizeof pack.id);
    return CKPT_OK;
}

/* One finding for each entry and pack, however many chunks are bad. Each checkpoint reports the
 * locations itself, since the one that met them first may have been removed before it could. */
static int find_if_bad(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    struct inspection *inspection = arg;
    struct location location = chunk_location(chunk);
    const char *problem = map_get(&inspection->verifier->chunks, &location, sizeof location),
               *of_pack;
    if (!*problem)
        return CKPT_OK;
    inspection->unloadable = true;
    TRY(pack_problem(&of_pack, inspection->verifier, chunk->pack));
    if (!*of_pack)
        TRY(VEC_PUSH(&inspection->locations, location));
    struct finding finding = {piece->entry.name, key_of_pack(location.pack), problem};
    const struct finding *last = inspection->findings.count
                                     ? &inspection->findings.items[inspection->findings.count - 1]
                                     : NULL;
    if (last && last->entry == finding.entry && strcmp(last->object.text, finding.object.text) == 0)
        return CKPT_OK;
    return VEC_PUSH(&inspection->findings, finding);
}

static int check_pack(struct inspection *inspection, struct pack_ref pack)
{
    struct finding finding = {.object = key_of_pack(pack.id)};
    TRY(pack_problem(&finding.problem, inspection->verifier, pack));
    if (!*finding.problem)
        return CKPT_OK;
    TRY(VEC_PUSH(&inspection->locations, (struct location){pack.id, WHOLE_PACK}));
    VEC_EACH (earlier, &inspection->findings)
        if (strcmp(earlier->object.text, finding.object.text) == 0)
            return CKPT_OK;
    return VEC_PUSH(&inspection->findings, finding);
}

static int inspect(struct inspection *inspection, const struct list_item *item)
{
    struct verifier *verifier = inspection->verifier;
    ckpt_store *store = verifier->store;
    int rc = manifest_reader_open_whole(&inspection->manifest, store->storage, item->save,
                                        &item->root, &verifier->meter->cancel);
    if (rc == CKPT_ECORRUPT) {
        inspection->unloadable = true;
        const char *problem = arena_strdup(&verifier->packs.arena, ckpt_error_message());
        rc = problem ? VEC_PUSH(&inspection->findings,
                                (struct finding){NULL, key_in_save(item->save, ""), problem})
                     : CKPT_ENOMEM;
    }
    TRY(rc);
    TRY(manifest_reader_each_chunk(&inspection->manifest, want_if_new, inspection));
    struct read_request check = {.storage = store->storage,
                                 .meter = verifier->meter,
                                 .threads = store_threads(store),
                                 .check_sha256 = true,
                                 .take = count_good,
                                 .damaged = note_bad,
                                 .arg = inspection};
    TRY(reader_run(&check, &inspection->wanted));
    TRY(check_chains(inspection, check));
    TRY(manifest_reader_each_chunk(&inspection->manifest, find_if_bad, inspection));
    for (size_t rank = 0; rank < inspection->manifest.root.part_count; rank++)
        for (size_t i = 0;
             inspection->manifest.parts[rank] && i < inspection->manifest.parts[rank]->pack_count;
             i++)
            TRY(check_pack(inspection, inspection->manifest.parts[rank]->packs[i]));
    return CKPT_OK;
}

static void add_row(struct verifier *verifier, const struct list_item *item,
                    const struct finding *finding)
{
    if (!verifier->report)
        return;
    if (item)
        list_item_add_cells(verifier->report, item);
    for (int i = 0; !item && i < 3; i++)
        table_add_null(verifier->report);
    table_add_text(verifier->report, finding->entry);
    table_add_text(verifier->report, finding->object.text);
    table_add_text(verifier->report, finding->problem);
}

static int report_findings(bool *damaged, const struct inspection *inspection,
                           const struct list_item *item)
{
    const struct finding *first = inspection->findings.items;
    if (first->entry)
        ckpt_error_set(CKPT_ECORRUPT, "\"%s\": %s: %s", first->entry, first->object.text,
                       first->problem);
    else
        ckpt_error_set(CKPT_ECORRUPT, "%s: %s", first->object.text, first->problem);
    int rc = damage_record(&inspection->verifier->unrecorded, inspection->verifier->store, item,
                           inspection->locations.items, inspection->locations.count,
                           inspection->unloadable);
    if (rc != CKPT_ECORRUPT)
        return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
    *damaged = true;
    failure_keep(&inspection->verifier->first, rc);
    VEC_EACH (finding, &inspection->findings)
        add_row(inspection->verifier, item, finding);
    return CKPT_OK;
}

int verify_checkpoint(bool *damaged, struct verifier *verifier, const struct list_item *item)
{
    struct inspection inspection = {.verifier = verifier};
    pthread_mutex_init(&inspection.lock, NULL);
    int rc = inspect(&inspection, item);
    *damaged = false;
    if (rc == CKPT_OK && inspection.findings.count > 0)
        rc = report_findings(damaged, &inspection, item);
    else if (rc == CKPT_OK)
        failure_keep(&verifier->unrecorded,
                     damage_clear(verifier->store, item, &inspection.manifest));
    pthread_mutex_destroy(&inspection.lock);
    VEC_FREE(&inspection.wanted);
    VEC_FREE(&inspection.locations);
    VEC_FREE(&inspection.findings);
    manifest_reader_close(&inspection.manifest);
    return rc;
}

struct log_check {
    struct verifier *verifier;
    uint64_t first, last;
    struct checksum previous;
    bool has_previous;
    size_t bad;
};

static int look_at_extent(void *arg, struct state *state)
{
    struct log_check *check = arg;
    check->first = max_u64(state->reset_at, 1);
    check->last = state->number;
    return CKPT_OK;
}

static int check_record(void *arg, uint64_t number, const struct record *record,
                        const struct buffer *object)
{
    struct log_check *check = arg;
    bool follows =
        record && (!check->has_previous || checksum_equal(record->previous, check->previous));
    check->has_previous = record != NULL;
    check->previous = envelope_checksum(object);
    if (follows)
        return CKPT_OK;
    if (record)
        ckpt_error_set(CKPT_ECORRUPT, "log record %" PRIu64 " does not follow from the one before",
                       number);
    check->bad++;
    failure_keep(&check->verifier->first, CKPT_ECORRUPT);
    add_row(check->verifier, NULL,
            &(struct finding){NULL, key_of_record(number), ckpt_error_message()});
    return CKPT_OK;
}

int verify_log(size_t *bad, struct verifier *verifier)
{
    const cancel_flag *cancel = &verifier->meter->cancel;
    struct log_check check = {.verifier = verifier};
    TRY(log_look(&verifier->store->log, look_at_extent, &check, cancel));
    TRY(log_scan(verifier->store->storage, check.first, check.last, check_record, &check, cancel));
    *bad = check.bad;
    return CKPT_OK;
}

void verifier_free(struct verifier *verifier)
{
    map_free(&verifier->chunks);
    map_free(&verifier->packs);
}

struct verification {
    struct verifier verifier;
    char *address;
    ckpt_list *list;
    struct object_list objects;
    size_t uncommitted;
};

/* A save that is open or held may be about to commit, or have died just before it. Any other can
 * only be a checkpoint whose records were lost from the end of the log. */
static int note_uncommitted(void *arg, struct manifest_reader *manifest, enum save_status status,
                            bool known)
{
    struct verification *verification = arg;
    const struct root *root = &manifest->root;
    const struct description *description = &root->description;
    if (known)
        return CKPT_OK;
    if (status != SAVE_STATUS_UNKNOWN) {
        store_warn(verification->verifier.store,
                   "%s@%" PRId64 " is written but not committed, and is held as %.8s until its run "
                   "passes it: a resume or `chunkpoint repair` commits it",
                   description->run, description->summary.step,
                   uid_hex(description->summary.id).text);
        return CKPT_OK;
    }
    verification->uncommitted++;
    struct uid_text id = uid_hex(description->summary.id);
    failure_keep(&verification->verifier.first, fail(CKPT_ECORRUPT,
                                                     "the log has lost its record of %s@%" PRId64
                                                     ": `chunkpoint repair` recovers it",
                                                     description->run, description->summary.step));
    struct list_item item = {
        .info = {.id = id.text, .run = description->run, .step = description->summary.step}};
    add_row(&verification->verifier, &item,
            &(struct finding){NULL, key_of_root(root->save), ckpt_error_message()});
    return CKPT_OK;
}

static int run_verify(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"run", "step", "id", "entry", "object", "problem"};
    struct verification *verification = arg;
    struct verifier *verifier = &verification->verifier;
    verifier->meter = op_meter(op);
    TRY(op_new_report(&verifier->report, op, columns, COUNT_OF(columns)));
    size_t bad_records = 0, bad_checkpoints = 0;
    if (verification->address) {
        TRY(list_resolve(&verification->list, verifier->store, verification->address, NULL, 0));
    } else {
        TRY(verify_log(&bad_records, verifier));
        if (bad_records == 0)
            catalog_sync_audit(verifier->store);
        TRY(object_list_read(&verification->objects, verifier->store->storage, KEY_SAVES,
                             &verifier->meter->cancel));
        TRY(uncommitted_each(verifier->store, &verification->objects, note_uncommitted,
                             verification, &verifier->meter->cancel));
        bad_checkpoints = verification->uncommitted;
        TRY(list_store(&verification->list, verifier->store, NULL, LIST_ATTACHMENTS,
                       &verifier->meter->cancel));
    }
    VEC_EACH (item, &verification->list->checkpoints) {
        bool damaged;
        TRY(verify_checkpoint(&damaged, verifier, item));
        bad_checkpoints += damaged;
        if (!damaged && item->info.state == CKPT_STATE_DAMAGED)
            store_warn(verifier->store, "%s is whole again", list_item_label(item).text);
    }
    if (verifier->unrecorded.status != CKPT_OK &&
        !(verifier->store->options.flags & CKPT_STORE_READ_ONLY))
        store_warn(verifier->store, "the findings could not be recorded in the store: %s",
                   verifier->unrecorded.message);
    if (bad_records + bad_checkpoints <= 1)
        return failure_raise(&verifier->first);
    return fail(CKPT_ECORRUPT, "%zu checkpoints and %zu log records are damaged; first, %s",
                bad_checkpoints, bad_records, verifier->first.message);
}

static void release_verification(void *arg)
{
    struct verification *verification = arg;
    verifier_free(&verification->verifier);
    ckpt_store_close(verification->verifier.store);
    ckpt_list_free(verification->list);
    VEC_FREE(&verification->objects.objects);
    mem_free(verification->address);
    mem_free(verification);
}

int ckpt_store_verify(ckpt_op **op, ckpt_store *store, const char *address)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(store));
    struct verification *verification = mem_alloc(1, sizeof *verification);
    if (!verification)
        return CKPT_ENOMEM;
    verification->verifier.store = store_retain(store);
    if (!address || (verification->address = mem_strdup(address)))
        return op_start(op, run_verify, release_verification, verification);
    release_verification(verification);
    return CKPT_ENOMEM;
}

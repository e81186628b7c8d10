#include "engine/repair/verify.h"

#include "base/table.h"
#include "engine/chunk/pack.h"
#include "engine/pipeline/reader.h"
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
    struct verifier *checker;
    struct manifest_reader stored;
    pthread_mutex_t lock; /* of the verifier's maps, while the reader runs */
    struct fetch_list wanted;
    VEC(struct location) places;
    VEC(struct finding) findings;
    bool unloadable;
};

static int note_problem(struct map *problems, const void *key, size_t key_size)
{
    const char *problem = arena_strdup(&problems->memory, ckpt_error_message());
    return problem ? map_put(problems, key, key_size, problem) : CKPT_ENOMEM;
}

static int want_if_new(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    struct inspection *job = arg;
    struct location place = chunk_location(row);
    if (map_get(&job->checker->chunks, &place, sizeof place))
        return CKPT_OK;
    job->checker->progress->total_bytes += row->raw_size;
    TRY(map_mark(&job->checker->chunks, &place, sizeof place));
    return VEC_PUSH(&job->wanted, (struct fetch){.row = row});
}

static int count_good(void *arg, const struct fetch *wanted, const uint8_t *stored,
                      const uint8_t *raw)
{
    (void)stored;
    (void)raw;
    ((struct inspection *)arg)->checker->progress->done_bytes += wanted->row->raw_size;
    return CKPT_OK;
}

static int note_bad(void *arg, const struct fetch *wanted, struct location barred)
{
    (void)barred; /* check_pack finds a missing pack too */
    struct inspection *job = arg;
    struct location place = chunk_location(wanted->row);
    pthread_mutex_lock(&job->lock);
    int rc = note_problem(&job->checker->chunks, &place, sizeof place);
    pthread_mutex_unlock(&job->lock);
    return rc == CKPT_OK ? count_good(arg, wanted, NULL, NULL) : rc;
}

/* Gives "" for a pack whose size and index are right. */
static int pack_problem(const char **problem, struct verifier *checker, struct pack_ref pack)
{
    if (!map_get(&checker->packs, &pack.id, sizeof pack.id)) {
        int rc = pack_check_index(checker->store->io, pack, &checker->progress->cancel);
        TRY(rc == CKPT_ECORRUPT ? note_problem(&checker->packs, &pack.id, sizeof pack.id)
            : rc == CKPT_OK     ? map_mark(&checker->packs, &pack.id, sizeof pack.id)
                                : rc);
    }
    *problem = map_get(&checker->packs, &pack.id, sizeof pack.id);
    return CKPT_OK;
}

/* One finding for each entry and pack, however many chunks are bad. Each checkpoint reports the
 * places itself, since the one that met them first may have been removed before it could. */
static int find_if_bad(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    struct inspection *job = arg;
    struct location place = chunk_location(row);
    const char *problem = map_get(&job->checker->chunks, &place, sizeof place), *of_pack;
    if (!*problem)
        return CKPT_OK;
    job->unloadable = true;
    TRY(pack_problem(&of_pack, job->checker, row->pack));
    if (!*of_pack)
        TRY(VEC_PUSH(&job->places, place));
    struct finding found = {piece->entry.name, key_of_pack(place.pack), problem};
    const struct finding *last =
        job->findings.count ? &job->findings.items[job->findings.count - 1] : NULL;
    if (last && last->entry == found.entry && strcmp(last->object.text, found.object.text) == 0)
        return CKPT_OK;
    return VEC_PUSH(&job->findings, found);
}

static int check_pack(struct inspection *job, struct pack_ref pack)
{
    struct finding found = {.object = key_of_pack(pack.id)};
    TRY(pack_problem(&found.problem, job->checker, pack));
    if (!*found.problem)
        return CKPT_OK;
    TRY(VEC_PUSH(&job->places, (struct location){pack.id, WHOLE_PACK}));
    VEC_EACH (earlier, &job->findings)
        if (strcmp(earlier->object.text, found.object.text) == 0)
            return CKPT_OK;
    return VEC_PUSH(&job->findings, found);
}

static int inspect(struct inspection *job, const struct list_item *one)
{
    struct verifier *checker = job->checker;
    ckpt_store *store = checker->store;
    int rc = manifest_reader_open_whole(&job->stored, store->io, one->save, &one->root,
                                        &checker->progress->cancel);
    if (rc == CKPT_ECORRUPT) {
        job->unloadable = true;
        const char *problem = arena_strdup(&checker->packs.memory, ckpt_error_message());
        rc = problem ? VEC_PUSH(&job->findings,
                                (struct finding){NULL, key_in_save(one->save, ""), problem})
                     : CKPT_ENOMEM;
    }
    TRY(rc);
    TRY(manifest_reader_each_chunk(&job->stored, want_if_new, job));
    struct read_request check = {.io = store->io,
                                 .progress = checker->progress,
                                 .threads = store->options.threads,
                                 .by_address = true,
                                 .take = count_good,
                                 .damaged = note_bad,
                                 .arg = job};
    TRY(reader_run(&check, &job->wanted));
    TRY(manifest_reader_each_chunk(&job->stored, find_if_bad, job));
    for (size_t rank = 0; rank < job->stored.top.part_count; rank++)
        for (size_t i = 0; job->stored.parts[rank] && i < job->stored.parts[rank]->pack_count; i++)
            TRY(check_pack(job, job->stored.parts[rank]->packs[i]));
    return CKPT_OK;
}

static void add_row(struct verifier *checker, const struct list_item *one,
                    const struct finding *found)
{
    if (!checker->report)
        return;
    if (one)
        list_item_add_cells(checker->report, one);
    for (int i = 0; !one && i < 3; i++)
        table_add_null(checker->report);
    table_add_text(checker->report, found->entry);
    table_add_text(checker->report, found->object.text);
    table_add_text(checker->report, found->problem);
}

static int report_findings(bool *damaged, const struct inspection *job, const struct list_item *one)
{
    const struct finding *first = job->findings.items;
    if (first->entry)
        ckpt_error_set(CKPT_ECORRUPT, "\"%s\": %s: %s", first->entry, first->object.text,
                       first->problem);
    else
        ckpt_error_set(CKPT_ECORRUPT, "%s: %s", first->object.text, first->problem);
    int rc = damage_record(&job->checker->unrecorded, job->checker->store, one, job->places.items,
                           job->places.count, job->unloadable);
    if (rc != CKPT_ECORRUPT)
        return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
    *damaged = true;
    failure_keep(&job->checker->first, rc);
    VEC_EACH (found, &job->findings)
        add_row(job->checker, one, found);
    return CKPT_OK;
}

int verify_checkpoint(bool *damaged, struct verifier *checker, const struct list_item *one)
{
    struct inspection job = {.checker = checker};
    pthread_mutex_init(&job.lock, NULL);
    int rc = inspect(&job, one);
    *damaged = false;
    if (rc == CKPT_OK && job.findings.count > 0)
        rc = report_findings(damaged, &job, one);
    else if (rc == CKPT_OK)
        failure_keep(&checker->unrecorded, damage_clear(checker->store, one, &job.stored));
    pthread_mutex_destroy(&job.lock);
    VEC_FREE(&job.wanted);
    VEC_FREE(&job.places);
    VEC_FREE(&job.findings);
    manifest_reader_close(&job.stored);
    return rc;
}

struct log_check {
    struct verifier *checker;
    uint64_t first, last;
    struct checksum previous;
    bool has_previous;
    size_t bad;
};

static int look_at_extent(void *arg, struct state *now)
{
    struct log_check *job = arg;
    job->first = max_u64(now->reset_at, 1);
    job->last = now->number;
    return CKPT_OK;
}

static int check_record(void *arg, uint64_t number, const struct record *change,
                        const struct buffer *object)
{
    struct log_check *job = arg;
    bool follows =
        change && (!job->has_previous || checksum_equal(change->previous, job->previous));
    job->has_previous = change != NULL;
    job->previous = envelope_checksum(object);
    if (follows)
        return CKPT_OK;
    if (change)
        ckpt_error_set(CKPT_ECORRUPT, "log record %" PRIu64 " does not follow from the one before",
                       number);
    job->bad++;
    failure_keep(&job->checker->first, CKPT_ECORRUPT);
    add_row(job->checker, NULL,
            &(struct finding){NULL, key_of_record(number), ckpt_error_message()});
    return CKPT_OK;
}

int verify_log(size_t *bad, struct verifier *checker)
{
    const cancel_flag *cancel = &checker->progress->cancel;
    struct log_check job = {.checker = checker};
    TRY(log_look(&checker->store->log, look_at_extent, &job, cancel));
    TRY(log_scan(checker->store->io, job.first, job.last, check_record, &job, cancel));
    *bad = job.bad;
    return CKPT_OK;
}

void verifier_free(struct verifier *checker)
{
    map_free(&checker->chunks);
    map_free(&checker->packs);
}

struct verification {
    struct verifier checker;
    char *address;
    ckpt_list *list;
    struct object_list found;
    size_t unlogged;
};

/* A save that is open or held may be about to commit, or have died just before it. Any other can
 * only be a checkpoint whose records were lost from the end of the log. */
static int note_uncommitted(void *arg, struct manifest_reader *stored, enum save_status how,
                            bool known)
{
    struct verification *job = arg;
    const struct root *top = &stored->top;
    const struct description *said = &top->said;
    if (known)
        return CKPT_OK;
    if (how != SAVE_STATUS_UNKNOWN) {
        store_warn(job->checker.store,
                   "%s@%" PRId64 " is written but not committed, and is held as %.8s until its run "
                   "passes it: a resume or `chunkpoint repair` commits it",
                   said->run, said->facts.step, uid_hex(said->facts.id).text);
        return CKPT_OK;
    }
    job->unlogged++;
    struct uid_text id = uid_hex(said->facts.id);
    failure_keep(&job->checker.first, fail(CKPT_ECORRUPT,
                                           "the log has lost its record of %s@%" PRId64
                                           ": `chunkpoint repair` recovers it",
                                           said->run, said->facts.step));
    struct list_item one = {.info = {.id = id.text, .run = said->run, .step = said->facts.step}};
    add_row(&job->checker, &one,
            &(struct finding){NULL, key_of_root(top->save), ckpt_error_message()});
    return CKPT_OK;
}

static int run_verify(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"run", "step", "id", "entry", "object", "problem"};
    struct verification *job = arg;
    struct verifier *checker = &job->checker;
    checker->progress = op_meter(op);
    TRY(op_new_report(&checker->report, op, columns, COUNT_OF(columns)));
    size_t bad_records = 0, bad_checkpoints = 0;
    if (job->address) {
        TRY(list_resolve(&job->list, checker->store, job->address, NULL, 0));
    } else {
        TRY(verify_log(&bad_records, checker));
        if (bad_records == 0)
            catalog_sync_audit(checker->store);
        TRY(object_list_read(&job->found, checker->store->io, KEY_SAVES,
                             &checker->progress->cancel));
        TRY(uncommitted_each(checker->store, &job->found, note_uncommitted, job,
                             &checker->progress->cancel));
        bad_checkpoints = job->unlogged;
        TRY(list_store(&job->list, checker->store, NULL, LIST_ATTACHMENTS,
                       &checker->progress->cancel));
    }
    VEC_EACH (one, &job->list->checkpoints) {
        bool damaged;
        TRY(verify_checkpoint(&damaged, checker, one));
        bad_checkpoints += damaged;
        if (!damaged && one->info.state == CKPT_STATE_DAMAGED)
            store_warn(checker->store, "%s is whole again", list_item_label(one).text);
    }
    if (checker->unrecorded.status != CKPT_OK &&
        !(checker->store->options.flags & CKPT_STORE_READ_ONLY))
        store_warn(checker->store, "the findings could not be recorded in the store: %s",
                   checker->unrecorded.message);
    if (bad_records + bad_checkpoints <= 1)
        return failure_raise(&checker->first);
    return fail(CKPT_ECORRUPT, "%zu checkpoints and %zu log records are damaged; first, %s",
                bad_checkpoints, bad_records, checker->first.message);
}

static void release_verification(void *arg)
{
    struct verification *job = arg;
    verifier_free(&job->checker);
    ckpt_store_close(job->checker.store);
    ckpt_list_free(job->list);
    VEC_FREE(&job->found.objects);
    mem_free(job->address);
    mem_free(job);
}

int ckpt_store_verify(ckpt_op **op, ckpt_store *store, const char *address)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(store));
    struct verification *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    job->checker.store = store_retain(store);
    if (!address || (job->address = mem_strdup(address)))
        return op_start(op, run_verify, release_verification, job);
    release_verification(job);
    return CKPT_ENOMEM;
}

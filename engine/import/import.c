/* Import and attach: a save whose pieces are streamed from the files of a source. */
#include "engine/import/import.h"

#include "engine/import/compare.h"
#include "engine/load/checkpoint.h"
#include "engine/save/save.h"
#include "engine/store/store.h"
#include "engine/weights/pytorch_scan.h"

#include <string.h>

struct import_job {
    ckpt_import handle;
    ckpt_store *store;
    ckpt_save *save;             /* an attachment's is begun once the source's name is known */
    struct comparison *compared; /* takes the pieces in place of a save */
    const char *source_address;
    const char *checkpoint_address, *attachment_name;
    bool raw;
    ckpt_pickle_fn read_pickles;
    void *read_pickles_arg;
    struct file_source *source;
    struct weights_scan scan;
    struct meter *meter;
    struct buffer layout_bytes;
    struct arena arena;
};

/* Where a piece's bytes start. */
struct file_position {
    struct source_file file;
    uint64_t offset;
    const cancel_flag *cancel;
};

static int read_piece(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct file_position *from = arg;
    return source_read(&from->file, from->offset + offset, bytes, size, from->cancel);
}

static int take_pieces(struct import_job *job, const ckpt_piece *pieces, size_t count)
{
    return job->compared ? comparison_add(job->compared, pieces, count)
                         : ckpt_save_add(job->save, pieces, count);
}

/* A comparison reads in the store's order, which nobody can announce. */
static int expect_file(const struct import_job *job, const struct source_file *file,
                       uint64_t offset)
{
    return job->compared ? CKPT_OK : source_expect(file, offset);
}

static int add_piece(struct import_job *job, ckpt_piece piece, const struct source_file *file,
                     uint64_t offset)
{
    piece.struct_size = sizeof piece;
    piece.stream = read_piece;
    piece.stream_arg =
        arena_copy(&job->arena, &(struct file_position){*file, offset, &job->meter->cancel},
                   sizeof(struct file_position));
    if (!piece.stream_arg)
        return CKPT_ENOMEM;
    int rc = take_pieces(job, &piece, 1);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s%s", source_list(job->source)->root, file->path);
}

/* Prefixes keep the sets apart, unless a tensor's own name looks like one that has a prefix. */
static int claim_name(struct map *owners, const struct import_job *job,
                      const struct source_file *file, const char *name)
{
    const struct source_file *other = map_get(owners, name, strlen(name));
    if (other)
        return fail(CKPT_EINVAL,
                    "%s%s and %s would both give tensor '%s': import them apart, or raw",
                    source_list(job->source)->root, other->path, file->path, name);
    return map_put(owners, name, strlen(name), file);
}

static int add_shard(struct import_job *job, const struct weights_scan *scan, const char *prefix,
                     const struct layout_shard *shard, struct map *owners)
{
    const struct source_file *file = weights_scan_parsed(scan, shard->path);
    uint64_t data_start = SAFETENSORS_LENGTH_BYTES + shard->json_size;
    TRY(expect_file(job, file, data_start));
    VEC_EACH (tensor, &shard->header.tensors) {
        char *name = mem_format("%s%s", prefix, tensor->name);
        if (!name)
            return CKPT_ENOMEM;
        ckpt_piece piece = {
            .name = name, .dtype = tensor->dtype, .ndim = tensor->ndim, .shape = tensor->shape};
        int rc = scan->layout.sets.count > 1 ? claim_name(owners, job, file, name) : CKPT_OK;
        if (rc == CKPT_OK)
            rc = add_piece(job, piece, file, data_start + tensor->offset);
        mem_free(name);
        TRY(rc);
    }
    return CKPT_OK;
}

static int add_tensors(struct import_job *job, const struct weights_scan *scan)
{
    struct map owners = {0};
    int rc = CKPT_OK;
    VEC_EACH (set, &scan->layout.sets)
        for (size_t i = 0; i < set->shard_count && rc == CKPT_OK; i++)
            rc = add_shard(job, scan, set->prefix, &set->shards[i], &owners);
    map_free(&owners);
    return rc;
}

static int add_files(struct import_job *job, const struct weights_scan *scan)
{
    VEC_EACH (file, &source_list(job->source)->files) {
        ckpt_piece piece = {.name = file->path, .kind = CKPT_FILE, .size = file->size};
        if (weights_scan_parsed(scan, file->path))
            continue;
        TRY(expect_file(job, file, 0));
        TRY(add_piece(job, piece, file, 0));
    }
    return CKPT_OK;
}

static int add_pickles(struct import_job *job, struct weights_scan *scan)
{
    struct meter *meter = job->meter;
    if (!job->read_pickles)
        return fail(CKPT_EPICKLED, "%s is in a format that only PyTorch reads",
                    job->source_address);
    struct source_meter fetched = {&meter->done_bytes, &meter->total_bytes, &meter->cancel};
    VEC_EACH (file, &scan->pickles)
        TRY(pytorch_scan_fetch(file, &fetched));
    ckpt_table *files;
    const ckpt_piece *pieces = NULL;
    size_t count = 0;
    TRY(pytorch_scan_table(&files, scan));
    int rc = job->read_pickles(job->read_pickles_arg, files, &pieces, &count);
    ckpt_table_free(files);
    TRY(rc);
    rc = take_pieces(job, pieces, count);
    return rc == CKPT_OK ? pytorch_scan_lay_out(scan, pieces, count)
                         : fail_within(rc, "%s", job->source_address);
}

/* The download has the progress counters to itself, and leaves them empty for the save. */
static int download_files(struct import_job *job)
{
    const struct source_listing *listing = source_list(job->source);
    struct meter *meter = job->meter;
    const struct source_file **files =
        arena_alloc(&job->arena, listing->files.count, sizeof(void *));
    if (!files)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < listing->files.count; i++)
        files[i] = &listing->files.items[i];
    TRY(source_download(
        files, listing->files.count,
        &(struct source_meter){&meter->done_bytes, &meter->total_bytes, &meter->cancel}));
    meter->done_bytes = 0;
    meter->total_bytes = 0;
    return CKPT_OK;
}

static int add_everything(struct import_job *job)
{
    struct weights_scan *scan = &job->scan;
    TRY(scan->pickles.count > 0 ? add_pickles(job, scan) : add_tensors(job, scan));
    int rc = layout_encode(&job->layout_bytes, &scan->layout);
    if (rc != CKPT_OK)
        return fail_within(rc, "%s", job->source_address);
    TRY(add_files(job, scan));
    TRY(download_files(job));
    ckpt_piece piece = CKPT_PIECE_INIT;
    piece.name = LAYOUT_BLOB;
    piece.kind = CKPT_BLOB;
    piece.data = job->layout_bytes.data;
    piece.size = job->layout_bytes.size;
    return take_pieces(job, &piece, 1);
}

static int open_source(struct import_job *job, ckpt_op *op)
{
    job->meter = op_meter(op);
    struct source_options options = {store_address(job->store), !job->raw, &job->meter->cancel,
                                     job->store->options.timeout_ms};
    return source_open(&job->source, job->source_address, &options);
}

static int scan_source(struct import_job *job)
{
    job->scan = (struct weights_scan){
        .store = job->store, .source = job->source, .cancel = &job->meter->cancel};
    return weights_scan_source(&job->scan, job->raw);
}

static int look(ckpt_op *op, void *arg)
{
    struct import_job *job = arg;
    TRY(storage_check_writable(job->store->storage)); /* before a long download */
    TRY(open_source(job, op));
    if (!job->save) {
        const char *name = job->attachment_name;
        TRY(save_begin_attachment(&job->save, job->store, job->checkpoint_address,
                                  name ? name : source_list(job->source)->name));
    }
    TRY(scan_source(job));
    job->handle.has_pickles = job->scan.pickles.count > 0;
    return CKPT_OK;
}

static int run_import(ckpt_op *op, void *arg)
{
    struct import_job *job = arg;
    if (!job->handle.has_looked)
        TRY(look(op, job));
    /* The look may have been another operation, which has ended. */
    job->meter = op_meter(op);
    job->scan.cancel = &job->meter->cancel;
    source_set_cancel(job->source, &job->meter->cancel);
    TRY(add_everything(job));
    ckpt_save *save = job->save;
    job->save = NULL;
    return save_run_inline(save, op);
}

static void free_job(void *arg)
{
    struct import_job *job = arg;
    ckpt_save_discard(job->save);
    weights_scan_free(&job->scan);
    source_close(job->source);
    ckpt_store_close(job->store);
    buffer_free(&job->layout_bytes);
    arena_free(&job->arena);
    mem_free(job);
}

static int keep_text(const char **kept, struct import_job *job, const char *text)
{
    *kept = text ? arena_strdup(&job->arena, text) : NULL;
    return text && !*kept ? CKPT_ENOMEM : CKPT_OK;
}

static int new_job(struct import_job **job, ckpt_store *store, const char *address)
{
    TRY(store_check(store));
    if (!address || !*address)
        return fail(CKPT_EINVAL, "no file or folder was named");
    *job = mem_alloc(1, sizeof **job);
    if (!*job)
        return CKPT_ENOMEM;
    (*job)->handle = (ckpt_import){.look = look, .run = run_import, .free = free_job};
    (*job)->store = store_retain(store);
    return CKPT_OK;
}

static int hand_over(ckpt_import **import, struct import_job *job, const char *address, int rc)
{
    if (rc == CKPT_OK)
        rc = keep_text(&job->source_address, job, address);
    return import_hand_over(import, &job->handle, rc);
}

static int describe_import(struct import_job *job, const char *run, int64_t step,
                           const ckpt_import_options *given)
{
    ckpt_import_options options;
    TRY(options_copy(&options, sizeof options, given, "ckpt_import_options"));
    TRY(flags_check(options.flags, CKPT_IMPORT_RAW));
    job->raw = options.flags & CKPT_IMPORT_RAW;
    job->read_pickles = options.read_pickles;
    job->read_pickles_arg = options.read_pickles_arg;
    return save_begin_import(&job->save, job->store, run, step, options.save);
}

int ckpt_import_begin(ckpt_import **import, ckpt_store *store, const char *source, const char *run,
                      int64_t step, const ckpt_import_options *options)
{
    REQUIRE(import);
    *import = NULL;
    struct import_job *job;
    TRY(new_job(&job, store, source));
    return hand_over(import, job, source, describe_import(job, run, step, options));
}

int ckpt_store_import(ckpt_op **op, ckpt_store *store, const char *source, const char *run,
                      int64_t step, const ckpt_import_options *options)
{
    REQUIRE(op);
    *op = NULL;
    ckpt_import *import;
    TRY(ckpt_import_begin(&import, store, source, run, step, options));
    return ckpt_import_submit(op, import);
}

int import_inline(ckpt_op *op, ckpt_store *store, const char *source, const char *run, int64_t step,
                  const ckpt_import_options *options)
{
    struct import_job *job;
    TRY(new_job(&job, store, source));
    job->source_address = source;
    struct failure result = {0};
    if (failure_keep(&result, describe_import(job, run, step, options)) == CKPT_OK)
        failure_keep(&result, run_import(op, job));
    free_job(job);
    return failure_raise(&result);
}

static bool holds_as_files(const ckpt_checkpoint *stored, const struct source_listing *listing)
{
    VEC_EACH (file, &listing->files)
        if (!ckpt_checkpoint_find(stored, CKPT_FILE, file->path, CKPT_SHARED))
            return false;
    return true;
}

/* The source is read in the way that it was then, whatever is asked for now. */
static int run_comparison(struct import_job *job, ckpt_op *op)
{
    bool wants_files = job->raw;
    TRY(open_source(job, op));
    job->raw = holds_as_files(job->compared->stored, source_list(job->source));
    if (wants_files)
        job->read_pickles = NULL;
    TRY(scan_source(job));
    int rc = add_everything(job);
    if (rc == CKPT_EPICKLED && wants_files)
        return fail(CKPT_EEXISTS, "it does not hold PyTorch's files as they are");
    return rc == CKPT_OK ? comparison_finish(job->compared, op) : rc;
}

int import_compare(ckpt_op *op, ckpt_checkpoint *stored, const char *source,
                   const ckpt_import_options *options)
{
    struct import_job *job;
    struct comparison compared = {.stored = stored};
    TRY(new_job(&job, checkpoint_store(stored), source));
    job->source_address = source;
    job->compared = &compared;
    job->raw = options->flags & CKPT_IMPORT_RAW;
    job->read_pickles = options->read_pickles;
    job->read_pickles_arg = options->read_pickles_arg;
    struct failure result = {0};
    failure_keep(&result, run_comparison(job, op));
    comparison_free(&compared);
    free_job(job);
    return failure_raise(&result);
}

static int describe_attachment(struct import_job *job, const char *address, const char *name)
{
    REQUIRE(address);
    job->raw = true;
    TRY(keep_text(&job->checkpoint_address, job, address));
    return keep_text(&job->attachment_name, job, name);
}

int ckpt_store_attach(ckpt_op **op, ckpt_store *store, const char *address, const char *source,
                      const char *name)
{
    REQUIRE(op);
    *op = NULL;
    struct import_job *job;
    ckpt_import *import;
    TRY(new_job(&job, store, source));
    TRY(hand_over(&import, job, source, describe_attachment(job, address, name)));
    return ckpt_import_submit(op, import);
}
